#include "shardsim/data/analyzer/spool.h"

#include <algorithm>
#include <utility>

#include "shardsim/core/error.h"
#include "shardsim/io/interruption.h"

// Values are LEB128: seven bits a byte, the lowest first, with the top bit set on all but the last.
namespace shardsim::analysis {

std::string Workspace::path_of(const std::string& name) const {
  return directory.ends_with('/') ? directory + name : directory + "/" + name;
}

Spool::Spool(Workspace workspace) : workspace_(std::move(workspace)) {}

void Spool::put(std::int64_t value) {
  auto bits = static_cast<std::uint64_t>(value);
  for (; bits >= 0x80U; bits >>= 7U) tail_.push_back(static_cast<char>(bits | 0x80U));
  tail_.push_back(static_cast<char>(bits));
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

std::int64_t Spool::Reader::get() {
  std::uint64_t bits = 0;
  for (unsigned shift = 0; shift < 64; shift += 7) {
    if (next_ == buffer_.size()) fill();
    const auto byte = static_cast<unsigned char>(buffer_[next_++]);
    bits |= std::uint64_t{byte & 0x7fU} << shift;
    if (byte < 0x80U) break;
  }
  return static_cast<std::int64_t>(bits);
}

void Spool::Reader::fill() {
  // A merge has a reader for every run, so each holds little.
  constexpr std::int64_t kReadBytes = 4096;
  SHARDSIM_ASSERT(unread_.size() > 0);
  const std::int64_t on_disk = spool_->spilled_bytes_ - unread_.begin;
  const std::int64_t count = std::min(unread_.size(), kReadBytes);
  if (on_disk <= 0) {
    buffer_.assign(spool_->tail_, -on_disk, count);
  } else {
    buffer_.resize(std::min(count, on_disk));
    if (!spool_->file_ || !spool_->file_->read(unread_.begin, buffer_)) {
      throw EnvironmentError("a temporary file in " + spool_->workspace_.directory +
                             " is shorter than what was written to it");
    }
  }
  unread_.begin += count_of(buffer_);
  next_ = 0;
}

}  // namespace shardsim::analysis
