#include "shardsim/data/line_reader.h"

#include <iconv.h>

#include <algorithm>
#include <string_view>
#include <utility>

#include "shardsim/core/index.h"
#include "shardsim/data/text.h"
#include "shardsim/data/unpacked_file.h"

namespace shardsim {
namespace {

using namespace std::string_view_literals;

constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";

/// Converts text to UTF-8.
class Transcoder {
 public:
  explicit Transcoder(const char* encoding) : handle_(iconv_open("UTF-8", encoding)) {
    if (reinterpret_cast<std::intptr_t>(handle_) == -1) {
      throw EnvironmentError(std::string("this system cannot read ") + encoding + " text");
    }
  }
  Transcoder(const Transcoder&) = delete;
  Transcoder& operator=(const Transcoder&) = delete;
  ~Transcoder() { iconv_close(handle_); }

  /// Converts up to the first broken or incomplete character, and leaves the rest in `input`.
  std::string convert(std::string& input) {
    std::string output(3 * input.size(), '\0');
    char* from = input.data();
    char* to = output.data();
    std::size_t from_left = input.size();
    std::size_t to_left = output.size();
    iconv(handle_, &from, &from_left, &to, &to_left);
    input.erase(0, input.size() - from_left);
    output.resize(output.size() - to_left);
    return output;
  }

 private:
  iconv_t handle_;
};

/// Null for an encoding of one byte per ASCII letter. Without a byte order mark, UTF-16 shows in
/// the zero bytes of the first letters.
const char* wide_encoding_of(std::string_view start) {
  if (start.starts_with("\xFF\xFE\0\0"sv)) return "UTF-32LE";
  if (start.starts_with("\0\0\xFE\xFF"sv)) return "UTF-32BE";
  if (start.starts_with("\xFF\xFE")) return "UTF-16LE";
  if (start.starts_with("\xFE\xFF")) return "UTF-16BE";
  if (start.size() < 4) return nullptr;
  if (start[0] != 0 && start[1] == 0 && start[2] != 0 && start[3] == 0) return "UTF-16LE";
  if (start[0] == 0 && start[1] != 0 && start[2] == 0 && start[3] != 0) return "UTF-16BE";
  return nullptr;
}

/// Null unless the bytes open a format that people mistake for text.
const char* binary_format_of(std::string_view start) {
  if (start.starts_with("PK\x03\x04")) return "a zip archive or a spreadsheet";
  if (start.starts_with("\xD0\xCF\x11\xE0")) return "a spreadsheet";
  if (start.starts_with("PAR1\x15")) return "a Parquet file";
  if (start.starts_with("\x93NUMPY")) return "a NumPy array";
  if (start.starts_with("\x28\xB5\x2F\xFD")) return "compressed with zstd";
  if (start.starts_with("\xFD\x37zXZ")) return "compressed with xz";
  if (start.starts_with("BZh") && start.find("1AY&SY") == 4) return "compressed with bzip2";
  return nullptr;
}

void repair_encoding(std::string& line) {
  if (std::ranges::all_of(line, [](char c) { return static_cast<unsigned char>(c) < 0x80; }))
    return;
  // Files that were joined end to end have a mark at the start of each.
  while (line.starts_with(kByteOrderMark)) line.erase(0, kByteOrderMark.size());
  std::string rest = line;
  Transcoder("UTF-8").convert(rest);
  if (rest.empty()) return;
  rest = line;
  std::string converted = Transcoder("WINDOWS-1252").convert(rest);
  line = rest.empty() ? std::move(converted) : Transcoder("ISO-8859-1").convert(line);
}

}  // namespace

/// Unpacks the file and narrows a wide encoding, a block at a time.
class LineReader::Decoder {
 public:
  Decoder(const std::string& path, const SourceLocation& location) : file_(path, location) {}

  /// Empty at the end of the file.
  std::string next_block(const SourceLocation& location) {
    std::string bytes = file_.next_block(location);
    if (std::exchange(at_start_, false)) recognise(bytes, location);
    if (wide_encoding_ == nullptr) return bytes;
    undecoded_ += bytes;
    std::string text = Transcoder(wide_encoding_).convert(undecoded_);
    if (text.empty() && !undecoded_.empty()) {
      throw InputError("the text has a broken character after this line", "Save it again as UTF-8.",
                       location);
    }
    return text;
  }

 private:
  void recognise(std::string_view start, const SourceLocation& location) {
    if (const char* format = binary_format_of(start)) {
      throw InputError(std::string("this is not text: it is ") + format,
                       "Unpack it, or export it as text (plain or gzip).", location);
    }
    wide_encoding_ = wide_encoding_of(start);
  }

  UnpackedFile file_;
  const char* wide_encoding_ = nullptr;
  std::string undecoded_;
  bool at_start_ = true;
};

LineReader::LineReader(const std::string& path)
    : path_(escape_controls(path)),
      decoder_(std::make_unique<Decoder>(path, SourceLocation{path_})) {}

LineReader::~LineReader() = default;

SourceLocation LineReader::location() const { return {path_, line_number_ - count_of(peeked_)}; }

SourceLocation LineReader::reading_location() const { return {path_, line_number_}; }

bool LineReader::next(std::string& line) {
  if (peeked_.empty()) return read_line(line);
  line = std::move(peeked_.front());
  peeked_.pop_front();
  return true;
}

const std::string* LineReader::peek(std::size_t ahead) {
  for (std::string line; peeked_.size() <= ahead && read_line(line);) peeked_.push_back(line);
  return ahead < peeked_.size() ? &peeked_[ahead] : nullptr;
}

bool LineReader::fill() {
  if (position_ == text_.size()) {
    text_ = decoder_->next_block(reading_location());
    position_ = 0;
  }
  return !text_.empty();
}

bool LineReader::read_line(std::string& line) {
  line.clear();
  if (!fill()) return false;
  ++line_number_;
  while (fill()) {
    const std::size_t begin = position_;
    while (position_ < text_.size() && text_[position_] != '\n' && text_[position_] != '\r') {
      ++position_;
    }
    line.append(text_, begin, position_ - begin);
    if (line.size() > kMaxLineBytes) {
      throw InputError("the line is longer than 16 MiB", "Break it into shorter lines.",
                       reading_location());
    }
    if (position_ == text_.size()) continue;
    if (text_[position_++] == '\r' && fill() && text_[position_] == '\n') ++position_;
    break;
  }
  if (line.find('\0') != std::string::npos) {
    throw InputError("this is not text: it holds a zero byte",
                     "Unpack it, or export it as text (plain or gzip).", reading_location());
  }
  // DOS programs end a file with Ctrl-Z.
  if (line.ends_with('\x1A') && !fill()) line.pop_back();
  repair_encoding(line);
  return true;
}

}  // namespace shardsim
