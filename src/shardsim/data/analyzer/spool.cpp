#include "shardsim/data/analyzer/spool.h"

#include <array>
#include <cstring>
#include <utility>

#include "shardsim/core/error.h"
#include "shardsim/data/analyzer/indexed_format.h"
#include "shardsim/os/interruption.h"

// A block is its type and its length, as two 64-bit numbers, and then its values.
namespace shardsim::analysis {

std::string Workspace::path_of(const std::string& name) const {
  return directory.ends_with('/') ? directory + name : directory + "/" + name;
}

Spool::Spool(Workspace workspace) : workspace_(std::move(workspace)) {}

void Spool::append(std::span<const std::int64_t> block) {
  std::uint64_t used_bits = 0;
  for (const std::int64_t value : block) used_bits |= static_cast<std::uint64_t>(value);
  const auto most = static_cast<std::int64_t>(used_bits);
  const IntegerType type = most < 0 ? IntegerType::I64 : fitting_type(0, most);
  append_packed(IntegerType::I64, std::array{static_cast<std::int64_t>(type), count_of(block)},
                tail_);
  append_packed(type, block, tail_);
  if (count_of(tail_) >= workspace_.batch_size) spill();
}

void Spool::spill() {
  if (!writer_) {
    FileSystem& files = *workspace_.files;
    const std::string path = workspace_.path_of(".spool-" + workspace_.owner);
    files.make_directory(workspace_.directory);
    if (files.open(path)) files.remove(path);
    const SignalHold hold;
    writer_ = files.create(path);
    file_ = files.open(path);
    files.remove(path);
  }
  writer_->write(tail_);
  spilled_bytes_ += count_of(tail_);
  tail_.clear();
}

std::span<const std::int64_t> Spool::Reader::next_block() {
  load_block();
  next_ = block_.size();
  return block_;
}

std::vector<std::int64_t> Spool::Reader::get(std::int64_t count) {
  std::vector<std::int64_t> values(count);
  for (std::int64_t& value : values) value = get();
  return values;
}

void Spool::Reader::load_block() {
  std::array<std::int64_t, 2> header{};
  std::memcpy(header.data(), next_bytes(sizeof header).data(), sizeof header);
  const auto type = static_cast<IntegerType>(header[0]);
  unpack(type, next_bytes(header[1] * bytes_of(type)), block_);
  next_ = 0;
}

// Only whole blocks are spilled, so none is partly in the file.
std::string_view Spool::Reader::next_bytes(std::int64_t count) {
  SHARDSIM_ASSERT(count <= unread_.size());
  const std::int64_t start = std::exchange(unread_.begin, unread_.begin + count);
  if (start >= spool_->spilled_bytes_) {
    return std::string_view(spool_->tail_).substr(start - spool_->spilled_bytes_, count);
  }
  bytes_.resize(count);
  if (!spool_->file_ || !spool_->file_->read(start, bytes_)) {
    throw EnvironmentError("a temporary file in " + spool_->workspace_.directory +
                           " is shorter than what was written to it");
  }
  return bytes_;
}

}  // namespace shardsim::analysis
