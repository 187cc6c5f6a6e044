#include "shardsim/os/subprocess.h"

#include <poll.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <csignal>
#include <cstring>
#include <exception>
#include <system_error>
#include <thread>

#include "shardsim/core/error.h"
#include "shardsim/os/interruption.h"

namespace shardsim {
namespace {

constexpr timespec kGraceToExit{.tv_sec = 3};

volatile std::sig_atomic_t is_asked_to_pause = 0;

Termination termination_of(int wait_status) {
  if (WIFSIGNALED(wait_status)) return {.signal = WTERMSIG(wait_status)};
  return {.exit_code = WEXITSTATUS(wait_status)};
}

std::vector<char*> null_terminated(const std::vector<std::string>& strings) {
  std::vector<char*> pointers(strings.size() + 1);
  std::ranges::transform(strings, pointers.begin(),
                         [](const std::string& text) { return const_cast<char*>(text.c_str()); });
  return pointers;
}

/// The child gets `death_signal`, unless that is 0, when this process ends. It leaves by _exit,
/// because its stack and its buffered output are the parent's.
template <typename Body>
pid_t fork_child(int death_signal, const Body& body) {
  const pid_t parent = ::getpid();
  const pid_t child = ::fork();
  if (child < 0) throw std::system_error(errno, std::generic_category());
  if (child > 0) return child;
  if (death_signal == SIGTERM) std::signal(SIGTERM, SIG_DFL);
  ::prctl(PR_SET_PDEATHSIG, death_signal);
  if (::getppid() != parent) ::_exit(1);
  try {
    body();
  } catch (...) {
    std::terminate();
  }
  ::_exit(0);
}

void set_ending_signals(void (*disposition)(int)) {
  for (const int signal : {SIGINT, SIGTERM, SIGHUP}) std::signal(signal, disposition);
}

// The rest of this namespace runs between fork and exec, and so allocates nothing.
struct PreparedCommand {
  char* const* arguments;
  char* const* environment;
  std::array<int, 3> streams;

  /// Returns only if it fails.
  void exec() const {
    for (int stream = 0; stream < 3; ++stream) ::dup2(streams[stream], stream);
    ::execvpe(arguments[0], arguments, environment);
  }
};

[[noreturn]] void exec_under_watchdog(const PreparedCommand& command) {
  ::setpgid(0, 0);
  set_ending_signals(SIG_DFL);
  std::signal(SIGPIPE, SIG_DFL);
  sigset_t none;
  sigemptyset(&none);
  ::sigprocmask(SIG_SETMASK, &none, nullptr);
  command.exec();
  write_all(STDERR_FILENO, command.arguments[0]);
  write_all(STDERR_FILENO, " cannot be run\n");
  ::_exit(127);
}

/// A failed exec writes its errno to `report`, and a successful one closes it.
void exec_directly(const PreparedCommand& command, int report) {
  // A second signal makes mpirun quit at once and leave its ranks and files behind, so it must not
  // get those of our process group as well as ours.
  ::setpgid(0, 0);
  // Outside the terminal's group, it would be stopped for using the terminal.
  std::signal(SIGTTOU, SIG_IGN);
  std::signal(SIGTTIN, SIG_IGN);
  command.exec();
  const int error = errno;
  write_all(report, {reinterpret_cast<const char*>(&error), sizeof error});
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
void run_watchdog(const PreparedCommand& command, int lifeline) {
  ::setpgid(0, 0);
  ::prctl(PR_SET_CHILD_SUBREAPER, 1);
  set_ending_signals(SIG_IGN);
  std::signal(SIGCHLD, [](int) {});
  sigset_t blocked;
  sigemptyset(&blocked);
  const sigset_t none = blocked;
  sigaddset(&blocked, SIGCHLD);
  ::sigprocmask(SIG_SETMASK, &blocked, nullptr);

  const pid_t program = ::fork();
  if (program == 0) exec_under_watchdog(command);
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
}

}  // namespace

std::string Termination::describe() const {
  if (signal == 0) return "the process exited with status " + std::to_string(exit_code);
  return "the process was ended by signal " + std::to_string(signal) + " (" + ::strsignal(signal) +
         ")";
}

Subprocess::Subprocess(const Command& command, Cleanup cleanup) : stop_signal_(SIGTERM) {
  SHARDSIM_ASSERT(!command.arguments.empty());
  const std::vector<char*> arguments = null_terminated(command.arguments);
  std::vector<char*> environment;
  if (command.environment) environment = null_terminated(*command.environment);
  const PreparedCommand prepared{
      arguments.data(), command.environment ? environment.data() : environ, command.streams};
  Descriptor far_end;
  if (cleanup == Cleanup::ByWatchdog) {
    open_socket_pair(lifeline_, far_end);
    child_ = fork_child(0, [&] { run_watchdog(prepared, far_end.get()); });
    return;
  }
  Descriptor report;
  open_pipe(report, far_end);
  child_ = fork_child(stop_signal_, [&] { exec_directly(prepared, far_end.get()); });
  far_end.reset();
  static_cast<void>(
      read_all(report.get(), {reinterpret_cast<char*>(&exec_error_), sizeof exec_error_}));
}

Subprocess::Subprocess(const std::function<void()>& body) : stop_signal_(SIGKILL) {
  child_ = fork_child(stop_signal_, [&] {
    set_ending_signals(SIG_IGN);
    body();
  });
}

Subprocess::~Subprocess() {
  if (is_unreaped()) stop();
}

Termination Subprocess::stop() {
  if (lifeline_.get() >= 0) {
    ::send(lifeline_.get(), "k", 1, MSG_NOSIGNAL);
  } else if (is_unreaped()) {
    ::kill(child_, stop_signal_);
  }
  return reap();
}

Termination Subprocess::wait_briefly() {
  SHARDSIM_ASSERT(lifeline_.get() >= 0);
  return reap();
}

Termination Subprocess::wait_forwarding_signals(const std::function<bool()>& is_stuck) {
  SHARDSIM_ASSERT(is_unreaped() && lifeline_.get() < 0);
  const auto on_pause = std::signal(SIGTSTP, [](int) { is_asked_to_pause = 1; });
  for (bool is_ending = false; !has_exited(child_);) {
    if (is_interrupted() && !is_ending) is_ending = ::kill(child_, SIGTERM) == 0;
    if (is_stuck && is_stuck()) ::kill(child_, SIGKILL);
    if (is_asked_to_pause != 0) {
      is_asked_to_pause = 0;
      ::kill(child_, SIGTSTP);
      std::raise(SIGSTOP);
      ::kill(child_, SIGCONT);
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
  std::signal(SIGTSTP, on_pause);
  return reap();
}

Termination Subprocess::reap() {
  int status = 0;
  const bool has_watchdog = lifeline_.get() >= 0;
  if (has_watchdog) {
    ::shutdown(lifeline_.get(), SHUT_WR);
    static_cast<void>(read_all(lifeline_.get(), {reinterpret_cast<char*>(&status), sizeof status}));
  }
  while (is_unreaped() && ::waitpid(child_, has_watchdog ? nullptr : &status, 0) < 0 &&
         errno == EINTR) {
  }
  child_ = -1;
  return termination_of(status);
}

}  // namespace shardsim
