#include "shardsim/core/error.h"

#include <string_view>
#include <utility>

namespace shardsim {
namespace {

std::string located(const SourceLocation& location, const std::string& cause,
                    const std::string& remedy) {
  std::string text = location.file;
  if (location.line > 0) text += ":" + std::to_string(location.line);
  if (!text.empty()) text += ": ";
  return text + cause + (remedy.empty() ? "" : "\n  " + remedy);
}

}  // namespace

InputError::InputError(std::string cause, std::string remedy, SourceLocation location)
    : std::runtime_error(located(location, cause, remedy)),
      cause_(std::move(cause)),
      remedy_(std::move(remedy)),
      location_(std::move(location)) {}

ConfigError::ConfigError(std::string key, std::string cause, std::string remedy)
    : InputError(std::move(cause), std::move(remedy)), key_(std::move(key)) {}

void fail_assertion(const char* condition, const char* file, int line) {
  const std::string_view path = file;
  throw InvariantError(std::string(path.substr(path.rfind('/') + 1)) + ":" + std::to_string(line) +
                       ": expected " + condition);
}

void require_size(const char* what, std::int64_t actual, std::int64_t expected) {
  if (actual == expected) return;
  throw ShapeError(std::string(what) + ": " + std::to_string(actual) + " elements where " +
                   std::to_string(expected) + " are needed");
}

}  // namespace shardsim
