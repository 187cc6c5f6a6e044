#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <string>

#include "shardsim/core/error.h"

namespace shardsim {

/// Streams the lines of a text file as UTF-8. The file may be gzipped; in UTF-8, UTF-16, UTF-32 or
/// Windows-1252; and end its lines with LF, CRLF or CR. Every failure is an InputError.
class LineReader {
 public:
  static constexpr std::size_t kMaxLineBytes = std::size_t{16} << 20U;

  explicit LineReader(const std::string& path);
  LineReader(const LineReader&) = delete;
  LineReader& operator=(const LineReader&) = delete;
  ~LineReader();

  /// Reads a line, without its ending. False at the end of the file.
  [[nodiscard]] bool next(std::string& line);
  /// The line that `next` will give after `ahead` others, or null if the file ends first.
  [[nodiscard]] const std::string* peek(std::size_t ahead);
  /// Of the line that `next` gave last.
  [[nodiscard]] SourceLocation location() const;

 private:
  class Decoder;

  /// Whether any text is left, after reading more if need be.
  bool fill();
  bool read_line(std::string& line);
  [[nodiscard]] SourceLocation reading_location() const;

  std::string path_;  ///< As messages spell it.
  std::int64_t line_number_ = 0;
  std::deque<std::string> peeked_;
  std::unique_ptr<Decoder> decoder_;
  std::string text_;
  std::size_t position_ = 0;
};

}  // namespace shardsim
