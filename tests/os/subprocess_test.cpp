#include "shardsim/os/subprocess.h"

#include <gtest/gtest.h>
#include <poll.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>

namespace shardsim {
namespace {

std::string line_from(const Descriptor& reader) {
  std::string line;
  for (char next = 0; read_all(reader.get(), {&next, 1}) && next != '\n';) line += next;
  return line;
}

/// Whether every process that had the pipe's other end is gone, or soon goes.
bool is_abandoned(const Descriptor& reader) {
  pollfd event{.fd = reader.get(), .events = POLLIN};
  return ::poll(&event, 1, 20'000) == 1 && (event.revents & POLLHUP) != 0;
}

Subprocess::Command shell_command(const char* script, const Descriptor& output) {
  return {.arguments = {"sh", "-c", script}, .streams = {0, output.get(), output.get()}};
}

TEST(Subprocess, passes_the_environment_and_reports_the_exit_code) {
  for (const auto cleanup : {Subprocess::Cleanup::ByWatchdog, Subprocess::Cleanup::ByProgram}) {
    Descriptor reader;
    Descriptor writer;
    open_pipe(reader, writer);
    Subprocess::Command command = shell_command("echo $GREETING; exit 7", writer);
    command.environment = std::vector<std::string>{"GREETING=hello"};
    Subprocess process(command, cleanup);
    writer.reset();
    EXPECT_EQ(line_from(reader), "hello");
    const Termination end = cleanup == Subprocess::Cleanup::ByWatchdog
                                ? process.wait_briefly()
                                : process.wait_forwarding_signals();
    EXPECT_EQ(end.describe(), "the process exited with status 7");
    EXPECT_FALSE(process.is_unreaped());
  }
}

TEST(Subprocess, says_that_a_program_is_missing) {
  Descriptor reader;
  Descriptor writer;
  open_pipe(reader, writer);
  const Subprocess::Command command{.arguments = {"/no/such"}, .streams = {0, 1, writer.get()}};
  EXPECT_EQ(Subprocess(command, Subprocess::Cleanup::ByProgram).exec_error(), ENOENT);
  EXPECT_EQ(Subprocess(command, Subprocess::Cleanup::ByWatchdog).wait_briefly().exit_code, 127);
  writer.reset();
  EXPECT_EQ(line_from(reader), "/no/such cannot be run");
}

TEST(Subprocess, leaves_no_orphan_when_its_owner_is_killed) {
  Descriptor reader;
  Descriptor writer;
  open_pipe(reader, writer);
  Subprocess owner([&] {
    const Subprocess fork([] { ::sleep(60); });
    const Subprocess launcher(shell_command("exec sleep 60", writer),
                              Subprocess::Cleanup::ByProgram);
    const Subprocess watched(shell_command("sleep 60 & echo started; wait", writer),
                             Subprocess::Cleanup::ByWatchdog);
    ::sleep(60);
  });
  writer.reset();
  ASSERT_EQ(line_from(reader), "started");
  EXPECT_EQ(owner.stop().signal, SIGKILL);
  EXPECT_TRUE(is_abandoned(reader));
}

}  // namespace
}  // namespace shardsim
