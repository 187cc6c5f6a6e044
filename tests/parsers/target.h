#pragma once

#include <cstddef>
#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "shardsim/core/error.h"

// Each parser has a function that takes any bytes through it. libFuzzer calls these, and so does a
// test with the inputs in fixtures/parsers/.
namespace shardsim::test::parsers {

// Each returns whether the input was accepted, and throws if the parser broke a promise.
bool run_checkpoint(std::string_view input);
bool run_data(std::string_view input);
bool run_evidence(std::string_view input);
bool run_indexed(std::string_view input);
bool run_matrix(std::string_view input);
bool run_printed(std::string_view input);
bool run_replies(std::string_view input);
bool run_scenario(std::string_view input);

struct Target {
  std::string_view name;
  bool (*run)(std::string_view input);
};

[[nodiscard]] std::span<const Target> all_targets();

/// Throws std::logic_error with the promise that does not hold.
void require(bool holds, const std::string& promise);

/// False if `read` throws an InputError, which must have a cause and a remedy, and name one of
/// `sources`. Any other exception passes through.
[[nodiscard]] bool accepts(const std::vector<std::string>& sources,
                           const std::function<void()>& read);

/// Takes the first byte off the input, as a number below `count`. "0" is 0, "1" is 1, and so on.
[[nodiscard]] std::size_t take_choice(std::string_view& input, std::size_t count);

/// An input that stands for several files or arguments has a line "====" between them. The result
/// is padded with empty parts to `least_count`.
[[nodiscard]] std::vector<std::string> parts_of(std::string_view input,
                                                std::size_t least_count = 1);

[[nodiscard]] std::vector<std::string> split(std::string_view text, std::string_view separator);

/// A file without a name on any disk, for readers that take a path.
class AnonymousFile {
 public:
  explicit AnonymousFile(std::string_view contents);
  AnonymousFile(const AnonymousFile&) = delete;
  AnonymousFile& operator=(const AnonymousFile&) = delete;
  ~AnonymousFile();

  [[nodiscard]] std::string path() const { return "/proc/self/fd/" + std::to_string(descriptor_); }

 private:
  int descriptor_;
};

}  // namespace shardsim::test::parsers
