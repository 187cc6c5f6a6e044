#include "tools/cli/console.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <iostream>
#include <string_view>
#include <utility>

#include "shardsim/core/text.h"
#include "shardsim/os/file_system.h"
#include "shardsim/os/interruption.h"
#include "tools/cli/memory_check.h"

namespace shardsim::cli {
namespace {

constexpr std::string_view kEraseLine = "\r\033[K";
constexpr std::chrono::milliseconds kRedrawingInterval{200};
constexpr std::chrono::seconds kLoggingInterval{30};
constexpr std::chrono::milliseconds kMemoryCheckInterval{100};
constexpr std::int64_t kLeastPageWidth = 60;
constexpr std::int64_t kMostPageWidth = 140;

bool is_capable_terminal(int descriptor) {
  return ::isatty(descriptor) == 1 && environment_value("TERM") != "dumb";
}

sim::Style style_of(int descriptor) {
  sim::Style style;
  style.colour = is_capable_terminal(descriptor) && environment_value("NO_COLOR").empty();
  winsize size{};
  if (::ioctl(descriptor, TIOCGWINSZ, &size) == 0 && size.ws_col > 0) {
    style.width = std::clamp<std::int64_t>(size.ws_col, kLeastPageWidth, kMostPageWidth);
  }
  return style;
}

}  // namespace

ProgressLine progress_line(ProgressStyle style) {
  const std::chrono::milliseconds interval =
      style == ProgressStyle::Logged ? kLoggingInterval : kRedrawingInterval;
  return {style, interval, std::chrono::steady_clock::now() + interval};
}

Console standard_console(std::string program) {
  return {.out = std::cout,
          .err = std::cerr,
          .out_style = style_of(STDOUT_FILENO),
          .err_style = style_of(STDERR_FILENO),
          .progress = progress_line(is_capable_terminal(STDERR_FILENO) ? ProgressStyle::Redrawn
                                                                       : ProgressStyle::Logged),
          .program = std::move(program)};
}

void print_result(const Arguments& arguments, Console& console,
                  const std::function<Json()>& document,
                  const std::function<void(sim::Page&)>& add_report) {
  if (arguments.has("--json")) {
    console.out << json_line(document()) + "\n";
    return;
  }
  sim::Page page(console.out_style);
  add_report(page);
  console.out << page.text();
}

Progress::~Progress() {
  if (std::exchange(console_.progress.is_drawn, false)) console_.err << kEraseLine << std::flush;
}

void Progress::update(const std::function<std::string()>& describe) {
  refuse_if_interrupted();
  const auto now = std::chrono::steady_clock::now();
  if (now >= next_memory_check_) {
    next_memory_check_ = now + kMemoryCheckInterval;
    require_memory_to_go_on(console_);
  }
  ProgressLine& line = console_.progress;
  if (line.style == ProgressStyle::Hidden || now < line.next_due) return;
  line.next_due = now + line.interval;
  if (line.style == ProgressStyle::Logged) {
    console_.err << "progress: " + shardsim::printable(describe()) + "\n" << std::flush;
    return;
  }
  line.is_drawn = true;
  // A line that wrapped could not be erased.
  const std::vector<std::string> lines =
      shardsim::wrapped(describe(), console_.err_style.width - 1);
  console_.err << kEraseLine << (lines.empty() ? "" : lines.front()) << std::flush;
}

}  // namespace shardsim::cli
