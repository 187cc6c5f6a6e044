#include "tests/parsers/target.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <stdexcept>
#include <utility>

namespace shardsim::test::parsers {

std::span<const Target> all_targets() {
  static constexpr auto kTargets = std::to_array<Target>({{"checkpoint", run_checkpoint},
                                                          {"data", run_data},
                                                          {"evidence", run_evidence},
                                                          {"indexed", run_indexed},
                                                          {"matrix", run_matrix},
                                                          {"printed", run_printed},
                                                          {"replies", run_replies},
                                                          {"scenario", run_scenario}});
  return kTargets;
}

void require(bool holds, const std::string& promise) {
  if (!holds) throw std::logic_error("it is not true that " + promise);
}

bool accepts(const std::vector<std::string>& sources, const std::function<void()>& read) {
  try {
    read();
    return true;
  } catch (const InputError& error) {
    const std::string message = error.what();
    require(!error.cause().empty() && !error.remedy().empty(),
            "this has a cause and a remedy: " + message);
    const auto is_named = [&](const std::string& source) {
      return error.location().file.starts_with(source) ||
             error.cause().find(source) != std::string::npos;
    };
    require(std::ranges::any_of(sources, is_named), "this names its source: " + message);
    return false;
  }
}

std::size_t take_choice(std::string_view& input, std::size_t count) {
  if (input.empty()) return 0;
  const auto number = static_cast<unsigned char>(input.front() - '0');
  input.remove_prefix(1);
  return number % count;
}

std::vector<std::string> parts_of(std::string_view input, std::size_t least_count) {
  std::vector<std::string> parts = split(input, "\n====\n");
  parts.resize(std::max(parts.size(), least_count));
  return parts;
}

std::vector<std::string> split(std::string_view text, std::string_view separator) {
  std::vector<std::string> pieces;
  for (std::size_t end = 0; (end = text.find(separator)) != std::string_view::npos;) {
    pieces.emplace_back(text.substr(0, end));
    text.remove_prefix(end + separator.size());
  }
  pieces.emplace_back(text);
  return pieces;
}

AnonymousFile::AnonymousFile(std::string_view contents)
    : descriptor_(::memfd_create("input", MFD_CLOEXEC)) {
  require(std::cmp_equal(::write(descriptor_, contents.data(), contents.size()), contents.size()),
          "an anonymous file can be written");
}

AnonymousFile::~AnonymousFile() { ::close(descriptor_); }

}  // namespace shardsim::test::parsers
