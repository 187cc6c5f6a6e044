#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "shardsim/core/error.h"

namespace arrow::io {
class BufferedInputStream;
class RandomAccessFile;
}  // namespace arrow::io

namespace shardsim::sim {

/// Streams the lines of a UTF-8 file, which may be compressed and may end its lines with LF, CRLF
/// or CR. Every failure is an InputError.
class LineReader {
 public:
  static constexpr std::size_t kMaxLineBytes = std::size_t{16} << 20U;

  explicit LineReader(std::string path);

  /// The first bytes, decompressed, which tell what kind of file it is. Valid until `next`.
  [[nodiscard]] std::string_view start() const { return text_; }
  /// In place of lines, for a binary format. A pipe or a compressed file is held in memory.
  [[nodiscard]] std::shared_ptr<arrow::io::RandomAccessFile> whole_file();

  /// The same as text. It stops soon after `most_bytes`.
  [[nodiscard]] std::string whole_text(std::size_t most_bytes);

  /// Reads a line, without its ending. False at the end of the file.
  [[nodiscard]] bool next(std::string& line);
  /// Of the line that `next` gave last.
  [[nodiscard]] const SourceLocation& location() const { return location_; }

 private:
  /// Whether any text is left, after reading more if need be.
  bool fill();

  std::string path_;
  SourceLocation location_;
  std::string compression_;
  std::shared_ptr<arrow::io::BufferedInputStream> bytes_;
  std::string text_;
  std::size_t position_ = 0;
};

}  // namespace shardsim::sim
