#pragma once

// Ctrl-C ends a program at once, unless it has unfinished files. Then the writing fails, as it
// would on a full disk, and the signal takes effect when that error has removed them.
namespace shardsim {

/// Makes SIGINT, SIGTERM, SIGHUP and SIGPIPE wait for every SignalHold, and makes a write past the
/// limit on file sizes an error instead of a signal. An ignored signal stays ignored, and a handler
/// that is already there still decides how the process ends. Only the first call counts. Without
/// it, a SignalHold does nothing.
void end_cleanly_on_signals();

/// Puts those signals off while it lives. Declare it before whatever cleans up.
class SignalHold {
 public:
  SignalHold();
  SignalHold(const SignalHold&) = delete;
  SignalHold& operator=(const SignalHold&) = delete;
  /// The last one to go ends the process, if a signal has come.
  ~SignalHold();
};

/// Whether a signal has been put off.
[[nodiscard]] bool is_interrupted();
/// Throws EnvironmentError if one has.
void refuse_if_interrupted();

}  // namespace shardsim
