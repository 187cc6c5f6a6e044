#include "shardsim/os/spool.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdlib>
#include <system_error>
#include <utility>

#include "shardsim/core/error.h"
#include "shardsim/os/descriptor.h"
#include "shardsim/os/interruption.h"
#include "shardsim/os/packed_integers.h"

namespace shardsim {
namespace {

/// A nameless file in $TMPDIR. Other users share that folder, so mkostemp makes it: the name cannot
/// be guessed, and only its owner can open it.
class TemporaryFile final : public FileWriter, public FileReader {
 public:
  TemporaryFile() {
    std::string path = temporary_folder() + "/shardsim-XXXXXX";
    file_.reset(::mkostemp(path.data(), O_CLOEXEC));
    require(file_.get() >= 0);
    ::unlink(path.c_str());
  }

  std::int64_t write_some(std::string_view bytes) override {
    require(write_all(file_.get(), bytes));
    return count_of(bytes);
  }
  void sync() override {}
  [[nodiscard]] std::int64_t size() const override { return ::lseek(file_.get(), 0, SEEK_END); }
  bool read(std::int64_t offset, std::span<char> bytes) override {
    const bool is_whole = read_all(file_.get(), bytes, offset);
    require(is_whole || errno == 0);
    return is_whole;
  }

  void replace_standard_input() const { require(::dup2(file_.get(), STDIN_FILENO) >= 0); }

 private:
  static void require(bool succeeded) {
    if (succeeded) return;
    const std::string cause = std::generic_category().message(errno);
    throw EnvironmentError(
        fmt::format("cannot use a temporary file in {:?}: {}\n  Make room there, or set TMPDIR to "
                    "another folder.",
                    temporary_folder(), cause));
  }

  Descriptor file_;
};

}  // namespace

void spool_standard_input() {
  struct stat input {};
  if (::fstat(STDIN_FILENO, &input) != 0) {
    throw InputError("standard input is closed", "Send the data to it, or name a file.");
  }
  if (!S_ISREG(input.st_mode)) {
    TemporaryFile copy;
    std::vector<char> bytes(std::size_t{1} << 16U);
    while (const ssize_t count = ::read(STDIN_FILENO, bytes.data(), bytes.size())) {
      if (count < 0 && errno == EINTR) continue;
      if (count < 0) {
        throw InputError("standard input cannot be read: " + std::generic_category().message(errno),
                         "Save the data as a file.");
      }
      copy.write(std::string_view(bytes.data(), count));
    }
    copy.replace_standard_input();
  }
  ::lseek(STDIN_FILENO, 0, SEEK_END);
}

Spool::Spool()
    : Spool(Workspace{.files = nullptr, .directory = temporary_folder(), .batch_size = 2048}) {}

Spool::Spool(Workspace workspace) : workspace_(std::move(workspace)) {}

// A block is its type and its length, as two 64-bit numbers, and then its values.
void Spool::append(std::span<const std::int64_t> block) {
  const auto most = static_cast<std::int64_t>(bits_used_by(block));
  const IntegerType type = most < 0 ? IntegerType::I64 : fitting_type(0, most);
  append_packed(IntegerType::I64, std::array{static_cast<std::int64_t>(type), count_of(block)},
                tail_);
  append_packed(type, block, tail_);
  spill_if_full();
}

void Spool::append_bytes(std::string_view bytes) {
  tail_ += bytes;
  spill_if_full();
}

void Spool::spill_if_full() {
  if (count_of(tail_) < workspace_.batch_size) return;
  if (!writer_) open_file();
  writer_->write(tail_);
  spilled_bytes_ += count_of(tail_);
  tail_.clear();
}

void Spool::open_file() {
  if (workspace_.files == nullptr) {
    const auto file = std::make_shared<TemporaryFile>();
    writer_ = file;
    file_ = file;
    return;
  }
  FileSystem& files = *workspace_.files;
  const std::string path = workspace_.path_of(".spool-" + workspace_.owner);
  files.make_directory(workspace_.directory);
  if (files.open(path)) files.remove(path);
  const SignalHold hold;
  writer_ = files.create(path);
  file_ = files.open(path);
  files.remove(path);
}

std::span<const std::int64_t> Spool::Reader::next_block() {
  load_block();
  next_ = block_.size();
  return block_;
}

std::vector<std::int64_t> Spool::Reader::get(std::int64_t count) {
  std::vector<std::int64_t> values;
  values.reserve(count);
  while (count_of(values) < count) {
    const std::span<const std::int64_t> some = get_some(count - count_of(values));
    values.insert(values.end(), some.begin(), some.end());
  }
  return values;
}

std::span<const std::int64_t> Spool::Reader::get_some(std::int64_t count) {
  while (next_ == block_.size()) load_block();
  const std::size_t taken = std::min<std::size_t>(block_.size() - next_, count);
  return std::span(block_).subspan(std::exchange(next_, next_ + taken), taken);
}

void Spool::Reader::load_block() {
  std::array<std::int64_t, 2> header{};
  read_bytes({reinterpret_cast<char*>(header.data()), sizeof header});
  const auto type = static_cast<IntegerType>(header[0]);
  bytes_.resize(header[1] * bytes_of(type));
  read_bytes(bytes_);
  unpack(type, bytes_, block_);
  next_ = 0;
}

// Only whole pieces are spilled, so none is partly in the file.
void Spool::Reader::read_bytes(std::span<char> bytes) {
  SHARDSIM_ASSERT(count_of(bytes) <= unread_.size());
  if (bytes.empty()) return;
  const std::int64_t start = std::exchange(unread_.begin, unread_.begin + count_of(bytes));
  if (start >= spool_->spilled_bytes_) {
    spool_->tail_.copy(bytes.data(), bytes.size(), start - spool_->spilled_bytes_);
  } else if (!spool_->file_ || !spool_->file_->read(start, bytes)) {
    throw EnvironmentError("a temporary file in " + spool_->workspace_.directory +
                           " is shorter than what was written to it");
  }
}

}  // namespace shardsim
