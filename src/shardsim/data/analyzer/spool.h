#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "shardsim/core/index.h"
#include "shardsim/io/file_system.h"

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

/// A growing list of integers of any length. All but its end is in a file without a name, which
/// vanishes even if the process is killed. Small values that are not negative take the least room.
class Spool {
 public:
  /// Valid while the spool stays where it is.
  class Reader {
   public:
    [[nodiscard]] bool at_end() const { return next_ == buffer_.size() && unread_.size() == 0; }
    [[nodiscard]] std::int64_t get();

   private:
    friend class Spool;
    Reader(const Spool& spool, Range positions) : spool_(&spool), unread_(positions) {}
    void fill();

    const Spool* spool_;
    Range unread_;
    std::string buffer_;
    std::size_t next_ = 0;
  };

  explicit Spool(Workspace workspace);

  void put(std::int64_t value);
  /// Where the next value goes.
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
