#pragma once

#include <zlib.h>

#include <cstdio>
#include <memory>
#include <string>

#include "shardsim/core/error.h"

namespace shardsim {

/// A file's bytes, unpacked if they are gzip. zlib's gzread would not do: it takes a later member
/// whose first bytes are damaged for the end of the file.
class UnpackedFile {
 public:
  /// Errors are InputErrors at the `location` of the call.
  UnpackedFile(const std::string& path, const SourceLocation& location);
  UnpackedFile(const UnpackedFile&) = delete;
  UnpackedFile& operator=(const UnpackedFile&) = delete;
  ~UnpackedFile();

  /// 64 KiB, but for the last. Empty at the end of the file.
  [[nodiscard]] std::string next_block(const SourceLocation& location);

 private:
  [[nodiscard]] std::string read_block(const SourceLocation& location);
  [[nodiscard]] std::string inflate_block(const SourceLocation& location);

  std::unique_ptr<std::FILE, int (*)(std::FILE*)> file_;
  std::string input_;  ///< The block last read.
  z_stream stream_{};
  bool is_gzip_ = false;
  bool is_inside_member_ = false;
};

}  // namespace shardsim
