#include "shardsim/os/spill.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <string>
#include <system_error>

#include "shardsim/core/error.h"
#include "shardsim/core/index.h"

namespace shardsim {
namespace {

constexpr std::size_t kSpilledChunkWords = 2048;

std::string spill_folder() {
  const char* folder = std::getenv("TMPDIR");
  return folder != nullptr && *folder != 0 ? folder : "/tmp";
}

[[noreturn]] void fail_to_spill(int error) {
  throw EnvironmentError(
      fmt::format("cannot use a temporary file in {:?}: {}\n  Make room there, or set TMPDIR to "
                  "another folder.",
                  spill_folder(), std::generic_category().message(error)));
}

int open_nameless_file() {
  std::string path = spill_folder() + "/shardsim-XXXXXX";
  const int descriptor = ::mkostemp(path.data(), O_CLOEXEC);
  if (descriptor < 0) fail_to_spill(errno);
  ::unlink(path.c_str());
  return descriptor;
}

/// Repeats a pread or pwrite until it has moved all the bytes.
template <typename Byte, typename Transfer>
void transfer_all(int descriptor, std::span<Byte> bytes, std::int64_t offset, Transfer transfer) {
  while (!bytes.empty()) {
    const ssize_t count = transfer(descriptor, bytes.data(), bytes.size(), offset);
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0) fail_to_spill(count < 0 ? errno : EIO);
    bytes = bytes.subspan(count);
    offset += count;
  }
}

}  // namespace

void spool_standard_input() {
  struct stat input {};
  if (::fstat(STDIN_FILENO, &input) != 0) {
    throw InputError("standard input is closed", "Send the data to it, or name a file.");
  }
  if (!S_ISREG(input.st_mode)) {
    const int copy = open_nameless_file();
    std::vector<std::byte> bytes(std::size_t{1} << 16U);
    std::int64_t size_bytes = 0;
    while (const ssize_t count = ::read(STDIN_FILENO, bytes.data(), bytes.size())) {
      if (count < 0 && errno == EINTR) continue;
      if (count < 0) {
        throw InputError("standard input cannot be read: " + std::generic_category().message(errno),
                         "Save the data as a file.");
      }
      transfer_all(copy, std::span(bytes).first(count), size_bytes, ::pwrite);
      size_bytes += count;
    }
    if (::dup2(copy, STDIN_FILENO) < 0) fail_to_spill(errno);
    ::close(copy);
  }
  ::lseek(STDIN_FILENO, 0, SEEK_END);
}

SpillFile::~SpillFile() {
  if (descriptor_ >= 0) ::close(descriptor_);
}

std::int64_t SpillFile::append(std::span<const std::int64_t> words) {
  if (descriptor_ < 0) descriptor_ = open_nameless_file();
  const std::int64_t offset = size_bytes_;
  transfer_all(descriptor_, std::as_bytes(words), offset, ::pwrite);
  size_bytes_ += count_of(std::as_bytes(words));
  return offset;
}

void SpillFile::read(std::int64_t offset, std::span<std::int64_t> words) const {
  transfer_all(descriptor_, std::as_writable_bytes(words), offset, ::pread);
}

void SpilledLists::append(std::span<const std::int64_t> list) {
  push(count_of(list));
  for (const std::int64_t word : list) push(word);
}

void SpilledLists::push(std::int64_t word) {
  if (tail_.size() == kSpilledChunkWords) {
    chunk_offsets_.push_back(file_->append(tail_));
    tail_.clear();
  }
  tail_.push_back(word);
}

bool SpilledLists::Reader::next(std::vector<std::int64_t>& list) {
  if (!refill()) return false;
  list.resize(chunk_[position_++]);
  for (std::int64_t& word : list) {
    if (position_ == chunk_.size()) refill();
    word = chunk_[position_++];
  }
  return true;
}

bool SpilledLists::Reader::refill() {
  if (position_ < chunk_.size()) return true;
  const std::vector<std::int64_t>& offsets = lists_->chunk_offsets_;
  if (next_chunk_ > offsets.size()) return false;
  if (next_chunk_ == offsets.size()) {
    chunk_ = lists_->tail_;
  } else {
    chunk_.resize(kSpilledChunkWords);
    lists_->file_->read(offsets[next_chunk_], chunk_);
  }
  ++next_chunk_;
  position_ = 0;
  return !chunk_.empty();
}

}  // namespace shardsim
