#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "shardsim/core/index.h"
#include "shardsim/os/file_system.h"

namespace shardsim::analysis {

/// The folder that results go to, which also takes whatever does not stay in memory.
struct Workspace {
  FileSystem* files = &local_file_system();
  std::string directory;
  /// Part of the names of temporary files. Processes that share the folder need different ones.
  std::string owner = "0";
  /// How many values are sent or written at a time. Every buffer is a small multiple of it.
  std::int64_t batch_size = std::int64_t{1} << 16;

  [[nodiscard]] std::string path_of(const std::string& name) const;
};

/// A growing list of blocks of integers, each in the narrowest type that holds it. All but its end
/// is in a file without a name, which vanishes even if the process is killed.
class Spool {
 public:
  /// Valid while the spool stays where it is. Read it by blocks or by values, not both.
  class Reader {
   public:
    [[nodiscard]] bool at_end() const { return next_ == block_.size() && unread_.size() == 0; }
    /// Valid until the next call.
    [[nodiscard]] std::span<const std::int64_t> next_block();
    [[nodiscard]] std::int64_t get() {
      while (next_ == block_.size()) load_block();
      return block_[next_++];
    }
    [[nodiscard]] std::vector<std::int64_t> get(std::int64_t count);

   private:
    friend class Spool;
    Reader(const Spool& spool, Range positions) : spool_(&spool), unread_(positions) {}
    void load_block();
    [[nodiscard]] std::string_view next_bytes(std::int64_t count);

    const Spool* spool_;
    Range unread_;
    std::string bytes_;
    std::vector<std::int64_t> block_;
    std::size_t next_ = 0;
  };

  explicit Spool(Workspace workspace);

  void append(std::span<const std::int64_t> block);
  /// Where the next block goes.
  [[nodiscard]] std::int64_t position() const { return spilled_bytes_ + count_of(tail_); }

  [[nodiscard]] Reader read() const { return {*this, {0, position()}}; }
  [[nodiscard]] Reader read(Range positions) const { return {*this, positions}; }

 private:
  void spill();

  Workspace workspace_;
  std::unique_ptr<FileWriter> writer_;
  std::unique_ptr<FileReader> file_;
  std::int64_t spilled_bytes_ = 0;
  std::string tail_;
};

}  // namespace shardsim::analysis
