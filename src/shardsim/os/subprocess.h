#pragma once

#include <sys/types.h>

#include <array>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "shardsim/os/descriptor.h"

namespace shardsim {

/// How a process ended.
struct Termination {
  int exit_code = 0;
  int signal = 0;  ///< 0 if it exited.

  [[nodiscard]] std::string describe() const;
};

/// A child process that outlives neither this object nor this process, even if that is killed.
/// The constructors throw std::system_error if no process can be made.
class Subprocess {
 public:
  struct Command {
    std::vector<std::string> arguments;  ///< The first is the program, which is found on PATH.
    std::optional<std::vector<std::string>> environment;  ///< As NAME=value. Left out: our own.
    std::array<int, 3> streams = {0, 1, 2};               ///< Its standard input, output and error.
  };

  /// Who ends the processes that a program starts. Either way it has a process group of its own, so
  /// the terminal's signals do not reach it.
  enum class Cleanup : std::uint8_t {
    /// A process in between kills and reaps the group, also when the program ends by itself. A
    /// program that cannot be run says so on its standard error, and exits with 127.
    ByWatchdog,
    /// The program is sent SIGTERM, and does the rest, as mpirun does.
    ByProgram,
  };

  Subprocess(const Command& command, Cleanup cleanup);
  /// Runs `body` in a fork of this process. It ignores the terminal's signals, so that Ctrl-C does
  /// not look like a crash, and it aborts if `body` throws.
  explicit Subprocess(const std::function<void()>& body);
  Subprocess(const Subprocess&) = delete;
  Subprocess& operator=(const Subprocess&) = delete;
  ~Subprocess();

  /// False once `stop` or one of the waits has returned. Call only one of them.
  [[nodiscard]] bool is_unreaped() const { return child_ > 0; }
  /// Ends it at once.
  Termination stop();

  /// ByWatchdog: becomes readable when the program and its group have ended.
  [[nodiscard]] int end_descriptor() const { return lifeline_.get(); }
  /// ByWatchdog: gives it three seconds to exit before it is killed.
  Termination wait_briefly();

  /// ByProgram: the errno with which the program could not be run, or 0.
  [[nodiscard]] int exec_error() const { return exec_error_; }
  /// ByProgram: passes Ctrl-Z on, and sends SIGTERM once if a SignalHold has put a signal off.
  /// Kills it once `is_stuck`, which is asked every 10 ms, says so.
  Termination wait_forwarding_signals(const std::function<bool()>& is_stuck = {});

 private:
  Termination reap();

  pid_t child_ = -1;  ///< The watchdog, if there is one.
  int stop_signal_;
  Descriptor lifeline_;
  int exec_error_ = 0;
};

}  // namespace shardsim
