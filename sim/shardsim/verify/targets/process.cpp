#include "shardsim/verify/targets/process.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>
#include <system_error>
#include <utility>

#include "shardsim/core/error.h"
#include "shardsim/core/text.h"
#include "shardsim/os/interruption.h"

namespace shardsim::sim::targets {
namespace {

constexpr std::chrono::milliseconds kLongestPoll{200};
constexpr std::size_t kChunkBytes = std::size_t{1} << 16U;
constexpr std::size_t kErrorTailBytes = 1500;
constexpr std::size_t kMostLoggedErrorBytes = std::size_t{1} << 24U;

}  // namespace

LineProcess::LineProcess(const std::vector<std::string>& command, const std::string& log_path) {
  if (!log_path.empty()) {
    log_.reset(::open(log_path.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666));
    if (log_.get() < 0) {
      throw InputError(std::string("the log cannot be written: ") + std::strerror(errno),
                       "Name another file with --target-log.", {log_path});
    }
  }
  try {
    Descriptor output_writer;
    Descriptor error_writer;
    open_pipe(input_reader_, input_);
    open_pipe(output_, output_writer);
    open_pipe(errors_, error_writer);
    for (const Descriptor* own : {&input_, &output_, &errors_}) {
      if (::fcntl(own->get(), F_SETFL, O_NONBLOCK) != 0)
        throw std::system_error(errno, std::generic_category());
    }
    const std::array streams = {input_reader_.get(), output_writer.get(), error_writer.get()};
    process_ =
        std::make_unique<Subprocess>(Subprocess::Command{.arguments = command, .streams = streams},
                                     Subprocess::Cleanup::ByWatchdog);
  } catch (const std::system_error& error) {
    throw EnvironmentError("the target cannot be started: " + error.code().message());
  }
}

LineProcess::~LineProcess() {
  try {
    if (process_->is_unreaped()) end(false);
  } catch (const EnvironmentError&) {
    return;  // The program has ended; only the end of its standard error is not in the log.
  }
}

Exchange LineProcess::ask(std::string request, std::size_t most_bytes,
                          std::chrono::milliseconds patience) {
  SHARDSIM_ASSERT(process_->is_unreaped());
  request += '\n';
  log("> ", request);
  error_tail_.clear();
  error_bytes_ = 0;
  std::string_view unsent = request;
  std::size_t searched = 0;
  for (std::chrono::steady_clock::duration waited{}; waited < patience;) {
    std::array<pollfd, 4> events = {pollfd{unsent.empty() ? -1 : input_.get(), POLLOUT},
                                    pollfd{output_.get(), POLLIN}, pollfd{errors_.get(), POLLIN},
                                    pollfd{process_->end_descriptor(), POLLIN}};
    const auto start = std::chrono::steady_clock::now();
    ::poll(events.data(), events.size(), kLongestPoll.count());
    refuse_if_interrupted();
    if (events[0].revents != 0) {
      const ssize_t count = ::write(input_.get(), unsent.data(), unsent.size());
      unsent.remove_prefix(std::max<ssize_t>(count, 0));
    }
    if (events[2].revents != 0) read_errors();
    const bool is_over = events[1].revents != 0 ? !read_output() : events[3].revents != 0;
    if (const std::size_t end = unread_.find('\n', searched); end != std::string::npos) {
      return take_line(end);
    }
    searched = unread_.size();
    if (searched > most_bytes) {
      return give_up(Response::Flood, fmt::format("wrote more than {} without ending its line",
                                                  as_bytes(static_cast<std::int64_t>(most_bytes))));
    }
    if (is_over) return give_up(Response::Death, "");
    // Capped, so that time spent suspended does not count against the program.
    waited += std::min<std::chrono::steady_clock::duration>(
        std::chrono::steady_clock::now() - start, 2 * kLongestPoll);
  }
  return give_up(Response::Silence,
                 fmt::format("did not answer within {}; if it is merely slow, raise --timeout",
                             as_duration(std::chrono::duration<double>(patience).count())));
}

Exchange LineProcess::take_line(std::size_t end) {
  log("< ", unread_);
  if (end + 1 == unread_.size()) return {Response::Line, std::exchange(unread_, {})};
  return give_up(Response::Flood, "answered with more than one line, of which the first is " +
                                      excerpt(std::string_view(unread_).substr(0, end)));
}

bool LineProcess::read_output() {
  std::array<char, kChunkBytes> chunk;
  const ssize_t count = ::read(output_.get(), chunk.data(), chunk.size());
  if (count > 0) unread_.append(chunk.data(), count);
  return count != 0;
}

void LineProcess::read_errors() {
  std::array<char, kChunkBytes> chunk;
  const ssize_t count = ::read(errors_.get(), chunk.data(), chunk.size());
  if (count == 0) errors_.reset();
  if (count <= 0) return;
  error_bytes_ += count;
  if (error_bytes_ < kMostLoggedErrorBytes) log("", std::string_view(chunk.data(), count));
  error_tail_.append(chunk.data(), count);
  if (error_tail_.size() > kErrorTailBytes) {
    error_tail_.erase(0, error_tail_.size() - kErrorTailBytes);
  }
}

Exchange LineProcess::give_up(Response response, const std::string& what) {
  // A program that has closed its output is about to exit, and its status says why.
  const Termination termination = end(response != Response::Death);
  std::string text =
      response == Response::Death ? "ended without an answer: " + termination.describe() : what;
  const std::size_t last = error_tail_.find_last_not_of(" \r\n");
  if (last == std::string::npos) return {response, text};
  const std::size_t first = error_bytes_ > kErrorTailBytes ? error_tail_.find('\n') + 1 : 0;
  text += "\nIts standard error ends:\n";
  return {response, text + error_tail_.substr(0, last + 1).substr(first <= last ? first : 0)};
}

Termination LineProcess::end(bool at_once) {
  input_.reset();
  const Termination termination = at_once ? process_->stop() : process_->wait_briefly();
  read_errors();
  return termination;
}

void LineProcess::log(std::string_view prefix, std::string_view text) const {
  if (log_.get() < 0) return;
  const off_t size_before = ::lseek(log_.get(), 0, SEEK_END);
  if (write_all(log_.get(), std::string(prefix).append(text))) return;
  const std::string cause = std::strerror(errno);
  // The log then still ends with a whole line.
  [[maybe_unused]] const int unless_a_device = ::ftruncate(log_.get(), size_before);
  throw EnvironmentError("the target's log cannot be written: " + cause +
                         "\n  Make room there, or name another file with --target-log.");
}

}  // namespace shardsim::sim::targets
