#pragma once

#include <chrono>
#include <functional>
#include <iosfwd>
#include <string>

#include "shardsim/report/page.h"

namespace shardsim::sim {
class MpiJob;
}

namespace shardsim::cli {

/// Where a command speaks. Results go to `out`, and all else to `err`.
struct Console {
  std::ostream& out;
  std::ostream& err;
  sim::Style out_style;
  sim::Style err_style;
  bool shows_progress = false;
  std::string program = "shardsim";  ///< As the user typed it, for commands that they may copy.
  sim::MpiJob* job = nullptr;        ///< The job that this process is part of, if any.
};

/// The standard streams, with colour and progress only on a terminal, and no colour with NO_COLOR.
[[nodiscard]] Console standard_console(std::string program);

/// A line on standard error that appears once work has taken a while, and is erased at its end.
class Progress {
 public:
  explicit Progress(Console& console,
                    std::chrono::milliseconds interval = std::chrono::milliseconds(200));
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress();

  /// Cheap enough for every step: `describe` is called only when the line is due to be redrawn.
  void update(const std::function<std::string()>& describe);

 private:
  Console& console_;
  std::chrono::milliseconds interval_;
  std::chrono::steady_clock::time_point next_draw_;
  bool is_drawn_ = false;
};

}  // namespace shardsim::cli
