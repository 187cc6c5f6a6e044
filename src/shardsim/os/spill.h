#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

// Room for more data than memory should hold.
namespace shardsim {

/// Unless standard input is a file, copies it to a nameless one in $TMPDIR, which takes its place.
/// It is left at its end, so that a child that inherits it reads nothing.
void spool_standard_input();

/// A nameless file in $TMPDIR, made on the first write. Any failure is an EnvironmentError.
class SpillFile {
 public:
  SpillFile() = default;
  SpillFile(const SpillFile&) = delete;
  SpillFile& operator=(const SpillFile&) = delete;
  ~SpillFile();

  /// Returns the byte offset of the words.
  [[nodiscard]] std::int64_t append(std::span<const std::int64_t> words);
  /// Several threads may read at once.
  void read(std::int64_t offset, std::span<std::int64_t> words) const;

 private:
  int descriptor_ = -1;
  std::int64_t size_bytes_ = 0;
};

/// Lists of integers that are written once and then read in order. All but the last few words are
/// in the file, which can be shared.
class SpilledLists {
 public:
  explicit SpilledLists(std::shared_ptr<SpillFile> file) : file_(std::move(file)) {}

  void append(std::span<const std::int64_t> list);

  /// The lists must outlive it, and stay where they are.
  class Reader {
   public:
    explicit Reader(const SpilledLists& lists) : lists_(&lists) {}

    /// False at the end.
    [[nodiscard]] bool next(std::vector<std::int64_t>& list);

   private:
    bool refill();

    const SpilledLists* lists_;
    std::size_t next_chunk_ = 0;
    std::vector<std::int64_t> chunk_;
    std::size_t position_ = 0;
  };

 private:
  void push(std::int64_t word);

  std::shared_ptr<SpillFile> file_;
  std::vector<std::int64_t> chunk_offsets_;
  std::vector<std::int64_t> tail_;
};

}  // namespace shardsim
