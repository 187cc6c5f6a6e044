#include "shardsim/os/interruption.h"

#include <unistd.h>

#include <array>
#include <atomic>
#include <csignal>

#include "shardsim/core/error.h"

namespace shardsim {
namespace {

using SignalHandler = void (*)(int);

std::atomic<int> signal_hold_count = 0;
std::atomic<int> held_signal = 0;
std::array<SignalHandler, NSIG> earlier_handlers{};

// Dying of the signal, not exiting, is what tells a shell to stop the script around us too.
void die_unless_handled(int signal) {
  if (earlier_handlers[signal] != nullptr) return;
  std::signal(signal, SIG_DFL);
  sigset_t only;
  sigemptyset(&only);
  sigaddset(&only, signal);
  ::pthread_sigmask(SIG_UNBLOCK, &only, nullptr);
  std::raise(signal);
  // A container's first process cannot be ended by a signal that it does not handle.
  ::_exit(128 + signal);
}

void on_ending_signal(int signal) {
  int none = 0;
  held_signal.compare_exchange_strong(none, signal);
  if (earlier_handlers[signal] != nullptr) earlier_handlers[signal](signal);
  if (signal_hold_count == 0) die_unless_handled(signal);
}

void take_over_signal(int signal, SignalHandler handler) {
  struct sigaction action {};
  ::sigaction(signal, nullptr, &action);
  if ((action.sa_flags & SA_SIGINFO) != 0 || action.sa_handler == SIG_IGN) return;
  if (action.sa_handler != SIG_DFL) earlier_handlers[signal] = action.sa_handler;
  action.sa_handler = handler;
  action.sa_flags = SA_RESTART;
  ::sigaction(signal, &action, nullptr);
}

}  // namespace

void end_cleanly_on_signals() {
  static std::atomic<bool> has_been_called = false;
  if (has_been_called.exchange(true)) return;
  for (const int signal : {SIGINT, SIGTERM, SIGHUP, SIGPIPE}) {
    take_over_signal(signal, on_ending_signal);
  }
  // The programs that we start would inherit SIG_IGN.
  take_over_signal(SIGXFSZ, [](int) {});
}

SignalHold::SignalHold() { ++signal_hold_count; }

SignalHold::~SignalHold() {
  if (--signal_hold_count == 0 && held_signal != 0) die_unless_handled(held_signal);
}

bool is_interrupted() { return held_signal != 0 && signal_hold_count > 0; }

void refuse_if_interrupted() {
  if (is_interrupted()) throw EnvironmentError("interrupted by a signal");
}

}  // namespace shardsim
