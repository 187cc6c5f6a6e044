#include "shardsim/readers/line_reader.h"

#include <arrow/io/api.h>
#include <arrow/util/compression.h>
#include <arrow/util/utf8.h>
#include <fmt/core.h>

#include <algorithm>
#include <cstring>
#include <filesystem>

#include "shardsim/readers/cells.h"
#include "shardsim/readers/table.h"

namespace shardsim::sim {
namespace {

using readers::checked;

constexpr std::int64_t kReadBytes = std::int64_t{1} << 18;

/// Arrow's own files must be able to seek, which a pipe is not.
class SequentialFile final : public arrow::io::InputStream {
 public:
  explicit SequentialFile(std::FILE* file)
      : file_(file, [](std::FILE* open) { return open == stdin ? 0 : std::fclose(open); }) {}

  arrow::Status Close() override { return {}; }
  [[nodiscard]] bool closed() const override { return false; }
  [[nodiscard]] arrow::Result<std::int64_t> Tell() const override { return 0; }
  arrow::Result<std::int64_t> Read(std::int64_t size, void* out) override {
    const auto count = static_cast<std::int64_t>(std::fread(out, 1, size, file_.get()));
    if (std::ferror(file_.get()) == 0) return count;
    return arrow::Status::IOError(std::strerror(errno));
  }
  arrow::Result<std::shared_ptr<arrow::Buffer>> Read(std::int64_t size) override {
    std::string bytes(size, '\0');
    ARROW_ASSIGN_OR_RAISE(size, Read(size, bytes.data()));
    bytes.resize(size);
    return arrow::Buffer::FromString(std::move(bytes));
  }

 private:
  std::unique_ptr<std::FILE, int (*)(std::FILE*)> file_;
};

auto buffered(std::shared_ptr<arrow::io::InputStream> bytes) {
  return checked(
      arrow::io::BufferedInputStream::Create(kReadBytes, readers::pool(), std::move(bytes)));
}

}  // namespace

LineReader::LineReader(std::string path)
    : path_(std::move(path)), location_{escape_controls(path_)} {
  arrow::util::InitializeUTF8();
  std::error_code absent;
  if (path_ == kStandardInput && std::filesystem::is_regular_file("/dev/stdin", absent)) {
    path_ = "/dev/stdin";
  }
  if (std::filesystem::is_directory(path_, absent)) {
    throw InputError("this is a directory", "Give the path of a file in it.", location_);
  }
  std::FILE* const file = path_ == kStandardInput ? stdin : std::fopen(path_.c_str(), "rbe");
  if (file == nullptr) {
    throw InputError(std::string("cannot open the file: ") + std::strerror(errno),
                     "Check the path and its permissions.", location_);
  }
  readers::guarded(location_, "file's", [&] {
    bytes_ = buffered(std::make_shared<SequentialFile>(file));
    const std::string_view magic = checked(bytes_->Peek(10));
    if (magic.starts_with("\x1F\x8B")) compression_ = "gzip";
    if (magic.starts_with("\x28\xB5\x2F\xFD") || magic.starts_with("P*M\x18"))
      compression_ = "zstd";
    if (magic.starts_with("BZh") && magic.ends_with("1AY&SY")) compression_ = "bz2";
    if (compression_.empty()) return;
    using arrow::util::Codec;
    const auto codec = checked(Codec::Create(checked(Codec::GetCompressionType(compression_))));
    bytes_ = buffered(
        checked(arrow::io::CompressedInputStream::Make(codec.get(), bytes_, readers::pool())));
  });
  fill();
}

std::shared_ptr<arrow::io::RandomAccessFile> LineReader::whole_file() {
  if (compression_.empty() && std::filesystem::is_regular_file(path_)) {
    return checked(arrow::io::ReadableFile::Open(path_, readers::pool()));
  }
  return std::make_shared<arrow::io::BufferReader>(arrow::Buffer::FromString(whole_text(SIZE_MAX)));
}

std::string LineReader::whole_text(std::size_t most_bytes) {
  std::string bytes;
  for (; bytes.size() <= most_bytes && fill(); position_ = text_.size()) bytes += text_;
  return bytes;
}

bool LineReader::fill() {
  if (position_ < text_.size()) return true;
  text_.resize(kReadBytes);
  readers::guarded(location_, compression_.empty() ? "file's" : compression_,
                   [&] { text_.resize(checked(bytes_->Read(kReadBytes, text_.data()))); });
  position_ = 0;
  return !text_.empty();
}

bool LineReader::next(std::string& line) {
  line.clear();
  if (!fill()) return false;
  ++location_.line;
  while (fill()) {
    const std::size_t begin = position_;
    position_ = std::min(std::strcspn(&text_[begin], "\r\n") + begin, text_.size());
    line.append(text_, begin, position_ - begin);
    if (line.size() > kMaxLineBytes) {
      throw InputError("the line is longer than 16 MiB", "Break it into shorter lines.", location_);
    }
    if (position_ == text_.size()) continue;
    const char end = text_[position_++];
    if (end == '\0') line += end;
    if (end == '\r' && fill() && text_[position_] == '\n') ++position_;
    break;
  }
  if (line.ends_with('\0') || !arrow::util::ValidateUTF8(line)) {
    const std::string word = readers::replaced(location_.file, "'", R"('\'')");
    throw InputError(
        "this is not UTF-8 text",
        fmt::format(
            "Binary data must be Parquet, Arrow IPC or NumPy, and compression gzip, zstd or "
            "bz2; unpack tar and xz. Convert text from its encoding, as in: iconv -f {} -t UTF-8 < "
            "'{}' > '{}.utf8'",
            line.ends_with('\0') ? "UTF-16" : "WINDOWS-1252", word, word),
        location_);
  }
  // DOS programs end a file with Ctrl-Z, and files that were joined have a byte order mark each.
  if (line.ends_with('\x1A') && !fill()) line.pop_back();
  while (line.starts_with(readers::kByteOrderMark)) line.erase(0, readers::kByteOrderMark.size());
  return true;
}

}  // namespace shardsim::sim
