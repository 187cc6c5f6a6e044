#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "shardsim/core/index.h"
#include "shardsim/os/file_system.h"

// Room for more data than memory should hold.
namespace shardsim {

/// Unless standard input is a file, copies it to a nameless one in $TMPDIR, which takes its place.
/// It is left at its end, so that a child that inherits it reads nothing.
void spool_standard_input();

/// A growing list of blocks of integers, each in the narrowest type that holds it. All but its end
/// is in a file without a name, which vanishes even if the process is killed.
class Spool {
 public:
  /// Valid while the spool stays where it is. Read it by blocks or by values, not both. Several
  /// threads may each use a reader of their own, as long as none appends.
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
    /// At least one value and at most `count`. Valid until the next call.
    [[nodiscard]] std::span<const std::int64_t> get_some(std::int64_t count);
    /// What `append_bytes` was given, in the same pieces. They may lie between whole blocks.
    void read_bytes(std::span<char> bytes);

   private:
    friend class Spool;
    Reader(const Spool& spool, Range positions) : spool_(&spool), unread_(positions) {}
    void load_block();

    const Spool* spool_;
    Range unread_;
    std::string bytes_;
    std::vector<std::int64_t> block_;
    std::size_t next_ = 0;
  };

  /// In $TMPDIR, where any failure is an EnvironmentError.
  explicit Spool();
  explicit Spool(Workspace workspace);
  Spool(Spool&&) = default;
  Spool& operator=(Spool&&) = default;
  ~Spool() = default;

  void append(std::span<const std::int64_t> block);
  /// For a caller that packs its own values.
  void append_bytes(std::string_view bytes);
  /// Where the next block goes.
  [[nodiscard]] std::int64_t position() const { return spilled_bytes_ + count_of(tail_); }

  [[nodiscard]] Reader read() const { return {*this, {0, position()}}; }
  [[nodiscard]] Reader read(Range positions) const { return {*this, positions}; }

 private:
  void spill_if_full();
  void open_file();

  Workspace workspace_;  ///< Without `files` in $TMPDIR.
  std::shared_ptr<FileWriter> writer_;
  std::shared_ptr<FileReader> file_;
  std::int64_t spilled_bytes_ = 0;
  std::string tail_;
};

}  // namespace shardsim
