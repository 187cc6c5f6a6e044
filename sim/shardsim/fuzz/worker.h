#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "shardsim/os/subprocess.h"

namespace shardsim::sim::fuzz {

using Message = std::vector<std::string>;
using Handler = std::function<Message(const Message&)>;

struct WorkerLimits {
  /// Processor time for one request, so that a busy machine does not pass for a hang. A request
  /// that blocks instead of spinning gets six times as long on the clock.
  std::chrono::milliseconds time{10'000};
  std::int64_t memory_bytes = 0;  ///< 0: no limit.
};

enum class Ending : std::uint8_t { Answered, Crashed, Hung };

struct Reply {
  Ending ending = Ending::Answered;
  Message message;    ///< If answered.
  std::string cause;  ///< If not.
};

/// A child process that answers one request at a time. After a crash or a hang the next request
/// starts another. It never outlives this object or this process, however that ends.
class Worker {
 public:
  Worker(Handler handler, WorkerLimits limits);

  [[nodiscard]] bool is_busy() const { return is_busy_; }
  /// Throws EnvironmentError if no process can be started.
  void send(const Message& request);
  /// Requires that `wait_for_any` returned this worker.
  [[nodiscard]] Reply receive();

  /// Those of the busy workers that have a reply, after waiting for a tenth of a second at most.
  [[nodiscard]] static std::vector<std::size_t> wait_for_any(
      std::span<const std::unique_ptr<Worker>> workers);

 private:
  void start();
  void serve(int socket) const;
  [[nodiscard]] bool is_overdue() const;

  Handler handler_;
  WorkerLimits limits_;
  Descriptor socket_;
  std::unique_ptr<Subprocess> process_;
  bool is_busy_ = false;
  std::chrono::steady_clock::duration waited_{};
};

/// What each of `worker_count` workers may take without the machine running out.
[[nodiscard]] std::int64_t memory_share(std::int32_t worker_count);

}  // namespace shardsim::sim::fuzz
