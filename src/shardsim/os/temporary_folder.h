#pragma once

#include <fmt/core.h>

#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <string>
#include <string_view>

#include "shardsim/core/error.h"

namespace shardsim {

/// A new folder in `parent` that goes when this object does.
class TemporaryFolder {
 public:
  TemporaryFolder(const std::filesystem::path& parent, std::string_view prefix)
      : path_(parent / prefix) {
    path_ += "XXXXXX";
    if (::mkdtemp(path_.data()) != nullptr) return;
    throw EnvironmentError(
        fmt::format("cannot make a scratch folder in {:?}: {}\n  Check its space and permissions.",
                    parent.string(), std::strerror(errno)));
  }
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;
  ~TemporaryFolder() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }

  [[nodiscard]] std::filesystem::path path() const { return path_; }

 private:
  std::string path_;
};

}  // namespace shardsim
