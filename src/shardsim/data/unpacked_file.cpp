#include "shardsim/data/unpacked_file.h"

#include <cerrno>
#include <cstring>
#include <new>
#include <utility>

namespace shardsim {
namespace {

constexpr unsigned kUnpackedBlockBytes = 1U << 16U;

[[noreturn]] void refuse_gzip(const SourceLocation& location) {
  throw InputError("the gzip data is cut short or damaged", "Copy or download the file again.",
                   location);
}

}  // namespace

UnpackedFile::UnpackedFile(const std::string& path, const SourceLocation& location)
    : file_(std::fopen(path.c_str(), "rbe"), std::fclose) {
  if (!file_) {
    const std::string reason = std::strerror(errno);
    throw InputError("cannot open the file: " + reason, "Check the path and its permissions.",
                     location);
  }
  input_ = read_block(location);
  is_gzip_ = input_.starts_with("\x1F\x8B");
  if (!is_gzip_) return;
  constexpr int kGzipOnly = 16;
  if (inflateInit2(&stream_, MAX_WBITS + kGzipOnly) != Z_OK) throw std::bad_alloc();
  stream_.next_in = reinterpret_cast<Bytef*>(input_.data());
  stream_.avail_in = static_cast<uInt>(input_.size());
}

UnpackedFile::~UnpackedFile() {
  if (is_gzip_) inflateEnd(&stream_);
}

std::string UnpackedFile::next_block(const SourceLocation& location) {
  if (is_gzip_) return inflate_block(location);
  return input_.empty() ? read_block(location) : std::exchange(input_, {});
}

std::string UnpackedFile::read_block(const SourceLocation& location) {
  if (std::feof(file_.get()) != 0) return {};
  std::string bytes(kUnpackedBlockBytes, '\0');
  bytes.resize(std::fread(bytes.data(), 1, bytes.size(), file_.get()));
  if (std::ferror(file_.get()) == 0) return bytes;
  const int cause = errno;
  if (cause == EISDIR) {
    throw InputError("this is a directory", "Give the path of a file in it.", location);
  }
  throw InputError(std::string("cannot read the file: ") + std::strerror(cause),
                   "Check the disk that it is on.", location);
}

// Whatever follows a member must be another.
std::string UnpackedFile::inflate_block(const SourceLocation& location) {
  std::string bytes(kUnpackedBlockBytes, '\0');
  stream_.next_out = reinterpret_cast<Bytef*>(bytes.data());
  stream_.avail_out = kUnpackedBlockBytes;
  while (stream_.avail_out > 0) {
    if (stream_.avail_in == 0) {
      input_ = read_block(location);
      stream_.next_in = reinterpret_cast<Bytef*>(input_.data());
      stream_.avail_in = static_cast<uInt>(input_.size());
      if (input_.empty() && !is_inside_member_) break;
    }
    const int status = inflate(&stream_, Z_NO_FLUSH);
    if (status == Z_MEM_ERROR) throw std::bad_alloc();
    if (status != Z_OK && status != Z_STREAM_END) refuse_gzip(location);
    is_inside_member_ = status == Z_OK;
    if (!is_inside_member_) inflateReset(&stream_);
  }
  bytes.resize(kUnpackedBlockBytes - stream_.avail_out);
  return bytes;
}

}  // namespace shardsim
