#include "shardsim/cli/console.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <iostream>
#include <string_view>

#include "shardsim/report/text.h"

namespace shardsim::cli {
namespace {

constexpr std::string_view kEraseLine = "\r\033[K";
constexpr std::int64_t kLeastPageWidth = 60;
constexpr std::int64_t kMostPageWidth = 140;

std::string_view environment_value(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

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

Console standard_console(std::string program) {
  return {.out = std::cout,
          .err = std::cerr,
          .out_style = style_of(STDOUT_FILENO),
          .err_style = style_of(STDERR_FILENO),
          .shows_progress = is_capable_terminal(STDERR_FILENO),
          .program = std::move(program)};
}

Progress::Progress(Console& console, std::chrono::milliseconds interval)
    : console_(console),
      interval_(interval),
      next_draw_(std::chrono::steady_clock::now() + interval) {}

Progress::~Progress() {
  if (is_drawn_) console_.err << kEraseLine << std::flush;
}

void Progress::update(const std::function<std::string()>& describe) {
  if (!console_.shows_progress) return;
  const auto now = std::chrono::steady_clock::now();
  if (now < next_draw_) return;
  next_draw_ = now + interval_;
  is_drawn_ = true;
  // A line that wrapped could not be erased.
  const std::vector<std::string> lines = sim::wrapped(describe(), console_.err_style.width - 1);
  console_.err << kEraseLine << (lines.empty() ? "" : lines.front()) << std::flush;
}

}  // namespace shardsim::cli
