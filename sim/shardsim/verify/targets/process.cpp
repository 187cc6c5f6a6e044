#include "shardsim/verify/targets/process.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <csignal>
#include <cstring>
#include <utility>

#include "shardsim/core/error.h"
#include "shardsim/core/text.h"
#include "shardsim/os/wait_status.h"

namespace shardsim::sim::targets {
namespace {

constexpr std::chrono::milliseconds kLongestPoll{200};
constexpr std::size_t kChunkBytes = std::size_t{1} << 16U;
constexpr std::size_t kErrorTailBytes = 1500;
constexpr std::size_t kMostLoggedErrorBytes = std::size_t{1} << 24U;
constexpr timespec kGraceToExit{.tv_sec = 3};

void require_call(bool succeeded) {
  if (succeeded) return;
  throw EnvironmentError(std::string("the target cannot be started: ") + std::strerror(errno));
}

void open_pipe(Descriptor& reader, Descriptor& writer) {
  std::array<int, 2> ends{};
  require_call(::pipe2(ends.data(), O_CLOEXEC) == 0);
  reader.reset(ends[0]);
  writer.reset(ends[1]);
}

bool write_all(int descriptor, std::string_view text) {
  for (ssize_t count = 0; !text.empty(); text.remove_prefix(count)) {
    count = ::write(descriptor, text.data(), text.size());
    if (count <= 0) return false;
  }
  return true;
}

// From here to `guard`, code runs between fork and exec, and so allocates nothing.
[[noreturn]] void become_program(char* const* words, std::array<int, 3> streams) {
  ::setpgid(0, 0);
  for (int stream = 0; stream < 3; ++stream) ::dup2(streams[stream], stream);
  for (const int signal : {SIGINT, SIGTERM, SIGHUP, SIGPIPE}) std::signal(signal, SIG_DFL);
  sigset_t none;
  sigemptyset(&none);
  ::sigprocmask(SIG_SETMASK, &none, nullptr);
  ::execvp(words[0], words);
  write_all(STDERR_FILENO, words[0]);
  write_all(STDERR_FILENO, " cannot be run\n");
  ::_exit(127);
}

/// Leaves it unreaped, so that its group's number cannot pass to another.
bool has_exited(pid_t program) {
  siginfo_t info{};
  return ::waitid(P_PID, program, &info, WEXITED | WNOHANG | WNOWAIT) != 0 || info.si_pid != 0;
}

void close_all_but_input() {
  if (::close_range(1, ~0U, 0) == 0) return;
  const long limit = std::min(::sysconf(_SC_OPEN_MAX), 1L << 16U);
  for (int descriptor = 1; descriptor < limit; ++descriptor) ::close(descriptor);
}

/// A byte on the lifeline means "kill it now", and its end "let it exit first". The answer is the
/// program's wait status.
[[noreturn]] void guard(char* const* words, std::array<int, 3> streams, int lifeline) {
  ::setpgid(0, 0);
  ::prctl(PR_SET_CHILD_SUBREAPER, 1);
  for (const int signal : {SIGINT, SIGTERM, SIGHUP}) std::signal(signal, SIG_IGN);
  std::signal(SIGCHLD, [](int) {});
  sigset_t blocked;
  sigemptyset(&blocked);
  const sigset_t none = blocked;
  sigaddset(&blocked, SIGCHLD);
  ::sigprocmask(SIG_SETMASK, &blocked, nullptr);

  const pid_t program = ::fork();
  if (program == 0) become_program(words, streams);
  if (program < 0) ::_exit(1);
  ::setpgid(program, program);
  ::dup2(lifeline, STDIN_FILENO);
  close_all_but_input();

  pollfd line{.fd = STDIN_FILENO, .events = POLLIN};
  while (!has_exited(program) && ::ppoll(&line, 1, nullptr, &none) < 0) {
  }
  char order = 0;
  if (::recv(STDIN_FILENO, &order, 1, MSG_DONTWAIT) != 1) {
    while (!has_exited(program) && ::ppoll(nullptr, 0, &kGraceToExit, &none) < 0) {
    }
  }
  ::kill(-program, SIGKILL);
  ::kill(program, SIGKILL);
  int status = 0;
  ::waitpid(program, &status, 0);
  while (::waitpid(-program, nullptr, 0) > 0) {
  }
  ::send(STDIN_FILENO, &status, sizeof(status), MSG_NOSIGNAL);
  ::_exit(0);
}

}  // namespace

void Descriptor::reset(int number) {
  if (number_ >= 0) ::close(number_);
  number_ = number;
}

LineProcess::LineProcess(const std::vector<std::string>& command, const std::string& log_path) {
  if (!log_path.empty()) {
    log_.reset(::open(log_path.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666));
    if (log_.get() < 0) {
      throw InputError(std::string("the log cannot be written: ") + std::strerror(errno),
                       "Name another file with --target-log.", {log_path});
    }
  }
  Descriptor output_writer;
  Descriptor error_writer;
  open_pipe(input_reader_, input_);
  open_pipe(output_, output_writer);
  open_pipe(errors_, error_writer);
  for (const Descriptor* own : {&input_, &output_, &errors_}) {
    require_call(::fcntl(own->get(), F_SETFL, O_NONBLOCK) == 0);
  }
  std::array<int, 2> ends{};
  require_call(::socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) == 0);
  lifeline_.reset(ends[0]);
  const Descriptor far_end(ends[1]);

  std::vector<std::string> words = command;
  std::vector<char*> pointers(words.size() + 1);
  std::ranges::transform(words, pointers.begin(), [](std::string& word) { return word.data(); });
  watchdog_ = ::fork();
  if (watchdog_ == 0) {
    guard(pointers.data(), {input_reader_.get(), output_writer.get(), error_writer.get()},
          far_end.get());
  }
  require_call(watchdog_ > 0);
}

LineProcess::~LineProcess() {
  try {
    if (watchdog_ > 0) end(false);
  } catch (const EnvironmentError&) {
    return;  // Only the log lacks the program's last words.
  }
}

Exchange LineProcess::ask(std::string request, std::size_t most_bytes,
                          std::chrono::milliseconds patience) {
  SHARDSIM_ASSERT(watchdog_ > 0);
  request += '\n';
  log("> ", request);
  error_tail_.clear();
  error_bytes_ = 0;
  std::string_view unsent = request;
  std::size_t searched = 0;
  for (std::chrono::steady_clock::duration waited{}; waited < patience;) {
    std::array<pollfd, 4> events = {pollfd{unsent.empty() ? -1 : input_.get(), POLLOUT},
                                    pollfd{output_.get(), POLLIN}, pollfd{errors_.get(), POLLIN},
                                    pollfd{lifeline_.get(), POLLIN}};
    const auto start = std::chrono::steady_clock::now();
    ::poll(events.data(), events.size(), kLongestPoll.count());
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
  const int status = end(response != Response::Death);
  std::string text =
      response == Response::Death ? "ended without an answer: " + describe_death(status) : what;
  const std::size_t last = error_tail_.find_last_not_of(" \r\n");
  if (last == std::string::npos) return {response, text};
  const std::size_t first = error_bytes_ > kErrorTailBytes ? error_tail_.find('\n') + 1 : 0;
  text += "\nIts standard error ends:\n";
  return {response, text + error_tail_.substr(0, last + 1).substr(first <= last ? first : 0)};
}

int LineProcess::end(bool at_once) {
  input_.reset();
  if (at_once) ::send(lifeline_.get(), "k", 1, MSG_NOSIGNAL);
  ::shutdown(lifeline_.get(), SHUT_WR);
  int status = 0;
  while (::recv(lifeline_.get(), &status, sizeof(status), 0) < 0 && errno == EINTR) {
  }
  while (::waitpid(watchdog_, nullptr, 0) < 0 && errno == EINTR) {
  }
  watchdog_ = -1;
  read_errors();
  return status;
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
