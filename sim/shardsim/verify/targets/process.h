#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "shardsim/os/subprocess.h"

namespace shardsim::sim::targets {

enum class Response : std::uint8_t { Line, Death, Silence, Flood };

struct Exchange {
  Response response = Response::Line;
  std::string text;  ///< The line, or else what happened, to follow "the target ".
};

/// A program that answers each line on its standard input with one on its standard output.
/// Neither it nor its children outlive this object.
class LineProcess {
 public:
  /// Appends all that is said to the file at `log_path`, unless that is empty. Throws
  /// EnvironmentError if no process can be made; a program that is missing just dies.
  LineProcess(const std::vector<std::string>& command, const std::string& log_path);
  LineProcess(const LineProcess&) = delete;
  LineProcess& operator=(const LineProcess&) = delete;
  /// Ends the program's input, and gives it a moment to exit.
  ~LineProcess();

  /// After anything but a line, the program has been ended.
  [[nodiscard]] Exchange ask(std::string request, std::size_t most_bytes,
                             std::chrono::milliseconds patience);

 private:
  /// Appends what can be read at once. False at the end of the input.
  bool read_output();
  void read_errors();
  [[nodiscard]] Exchange give_up(Response response, const std::string& what);
  [[nodiscard]] Exchange take_line(std::size_t end);
  Termination end(bool at_once);
  void log(std::string_view prefix, std::string_view text) const;

  Descriptor input_;
  Descriptor input_reader_;  ///< Held open, so that writing to a dead program raises no SIGPIPE.
  Descriptor output_;
  Descriptor errors_;
  Descriptor log_;
  std::unique_ptr<Subprocess> process_;
  std::string unread_;
  std::string error_tail_;
  std::size_t error_bytes_ = 0;  ///< Since the last request.
};

}  // namespace shardsim::sim::targets
