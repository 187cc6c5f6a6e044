#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <iosfwd>
#include <string>

#include "shardsim/os/json_values.h"
#include "shardsim/report/page.h"
#include "tools/cli/command.h"

namespace shardsim::sim {
class MpiJob;
}

namespace shardsim::cli {

enum class ProgressStyle : std::uint8_t {
  Hidden,
  Redrawn,  ///< One line of a terminal, which is erased at the end.
  Logged,   ///< A plain line now and then, for a file or a CI log.
};

/// The phases of a command share it, so that many short ones show progress too.
struct ProgressLine {
  ProgressStyle style = ProgressStyle::Hidden;
  std::chrono::milliseconds interval{};
  std::chrono::steady_clock::time_point next_due;
  bool is_drawn = false;
};

/// A line with the style's usual interval, first due after one of them.
[[nodiscard]] ProgressLine progress_line(ProgressStyle style);

/// Where a command speaks. Results go to `out`, and all else to `err`.
struct Console {
  std::ostream& out;
  std::ostream& err;
  sim::Style out_style;
  sim::Style err_style;
  ProgressLine progress;
  std::string program = "shardsim";  ///< As the user typed it, for commands that they may copy.
  std::string memory_remedy = kUsualMemoryRemedy;  ///< That of the command that runs.
  sim::MpiJob* job = nullptr;  ///< The job that this process is part of, if any.
};

/// The standard streams, with colour only on a terminal, and none with NO_COLOR.
[[nodiscard]] Console standard_console(std::string program);

/// Prints the document with --json, as one line of ASCII, and otherwise the report. Only the one
/// that is printed is made.
void print_result(const Arguments& arguments, Console& console,
                  const std::function<Json()>& document,
                  const std::function<void(sim::Page&)>& add_report);

/// Tells on standard error how far long work has come.
class Progress {
 public:
  explicit Progress(Console& console) : console_(console) {}
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress();

  /// Cheap enough for every step: `describe` is called only when a line is due. This is also where
  /// long work is stopped, by an EnvironmentError, if a signal waits or memory is about to run out.
  void update(const std::function<std::string()>& describe);

 private:
  Console& console_;
  std::chrono::steady_clock::time_point next_memory_check_;
};

}  // namespace shardsim::cli
