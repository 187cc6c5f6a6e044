#include "shardsim/fuzz/worker.h"

#include <poll.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/time.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <optional>
#include <system_error>
#include <utility>

#include "shardsim/core/error.h"
#include "shardsim/core/text.h"
#include "shardsim/os/machine_limits.h"

namespace shardsim::sim::fuzz {
namespace {

constexpr std::chrono::milliseconds kPollInterval{100};
constexpr int kClockAllowance = 6;
constexpr std::uint64_t kMostMessageBytes = std::uint64_t{1} << 30U;

// AddressSanitizer reserves terabytes, which any limit on memory would refuse.
#ifdef __SANITIZE_ADDRESS__
constexpr bool kCanLimitMemory = false;
#else
constexpr bool kCanLimitMemory = true;
#endif

void append_size(std::string& bytes, std::uint64_t size) {
  bytes.append(reinterpret_cast<const char*>(&size), sizeof(size));
}

// A peer that has gone shows when its answer is read.
void write_message(int socket, const Message& message) {
  std::string bytes;
  append_size(bytes, message.size());
  for (const std::string& part : message) append_size(bytes, part.size());
  for (const std::string& part : message) bytes += part;
  for (std::size_t done = 0; done < bytes.size();) {
    const ssize_t count = ::send(socket, bytes.data() + done, bytes.size() - done, MSG_NOSIGNAL);
    if (count < 0 && errno != EINTR) return;
    done += std::max<ssize_t>(count, 0);
  }
}

bool read_bytes(int socket, void* destination, std::size_t size) {
  return read_all(socket, {static_cast<char*>(destination), size});
}

std::optional<Message> read_message(int socket) {
  std::uint64_t count = 0;
  if (!read_bytes(socket, &count, sizeof(count)) || count > kMostMessageBytes) return std::nullopt;
  std::vector<std::uint64_t> sizes(count);
  if (!read_bytes(socket, sizes.data(), count * sizeof(count))) return std::nullopt;
  Message message;
  for (const std::uint64_t size : sizes) {
    if (size > kMostMessageBytes) return std::nullopt;
    if (!read_bytes(socket, message.emplace_back(size, '\0').data(), size)) return std::nullopt;
  }
  return message;
}

void lower_limit(decltype(RLIMIT_CORE) resource, rlim_t value) {
  rlimit limit{};
  if (::getrlimit(resource, &limit) != 0) return;
  limit.rlim_cur = std::min(limit.rlim_cur, value);
  ::setrlimit(resource, &limit);
}

void limit_processor_time(std::chrono::milliseconds time) {
  const itimerval timer{.it_value = {time.count() / 1000, time.count() % 1000 * 1000}};
  ::setitimer(ITIMER_PROF, &timer, nullptr);
}

}  // namespace

Worker::Worker(Handler handler, WorkerLimits limits)
    : handler_(std::move(handler)), limits_(limits) {}

void Worker::send(const Message& request) {
  SHARDSIM_ASSERT(!is_busy_);
  if (!process_) start();
  is_busy_ = true;
  waited_ = {};
  write_message(socket_.get(), request);
}

Reply Worker::receive() {
  is_busy_ = false;
  if (!is_overdue()) {
    if (std::optional<Message> message = read_message(socket_.get())) {
      return {.message = std::move(*message)};
    }
  }
  const Termination termination = std::exchange(process_, nullptr)->stop();
  socket_.reset();
  if (!is_overdue() && termination.signal != SIGPROF) {
    return {.ending = Ending::Crashed, .cause = termination.describe()};
  }
  const double seconds = std::chrono::duration<double>(limits_.time).count();
  return {.ending = Ending::Hung,
          .cause = "the run did not end within " + as_duration(seconds) +
                   "; if the case is merely large, raise --timeout"};
}

std::vector<std::size_t> Worker::wait_for_any(std::span<const std::unique_ptr<Worker>> workers) {
  std::vector<pollfd> sockets;
  for (const auto& worker : workers) {
    sockets.push_back({.fd = worker->is_busy_ ? worker->socket_.get() : -1, .events = POLLIN});
  }
  const auto start = std::chrono::steady_clock::now();
  ::poll(sockets.data(), sockets.size(), kPollInterval.count());
  // Capped, so that time spent suspended does not count against a worker.
  const auto elapsed = std::min<std::chrono::steady_clock::duration>(
      std::chrono::steady_clock::now() - start, kPollInterval);
  std::vector<std::size_t> ready;
  for (std::size_t i = 0; i < workers.size(); ++i) {
    if (!workers[i]->is_busy_) continue;
    if (sockets[i].revents == 0) workers[i]->waited_ += elapsed;
    if (sockets[i].revents != 0 || workers[i]->is_overdue()) ready.push_back(i);
  }
  return ready;
}

void Worker::start() {
  try {
    Descriptor far_end;
    open_socket_pair(socket_, far_end);
    process_ = std::make_unique<Subprocess>([&] {
      socket_.reset();
      serve(far_end.get());
    });
  } catch (const std::system_error& error) {
    throw EnvironmentError("a worker process cannot be started: " + error.code().message() +
                           "; try fewer --jobs");
  }
}

void Worker::serve(int socket) const {
  std::signal(SIGPROF, SIG_DFL);
  lower_limit(RLIMIT_CORE, 0);
  if (kCanLimitMemory && limits_.memory_bytes > 0) lower_limit(RLIMIT_DATA, limits_.memory_bytes);
  while (const std::optional<Message> request = read_message(socket)) {
    limit_processor_time(limits_.time);
    const Message answer = handler_(*request);
    limit_processor_time({});
    write_message(socket, answer);
  }
}

bool Worker::is_overdue() const { return waited_ > kClockAllowance * limits_.time; }

std::int64_t memory_share(std::int32_t worker_count) {
  constexpr std::int64_t kLeastBytes = std::int64_t{2} << 30U;
  const std::int64_t room = memory_room().bytes;
  return std::max(std::min(kLeastBytes, room), room / 2 / worker_count);
}

}  // namespace shardsim::sim::fuzz
