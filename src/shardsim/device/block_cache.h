#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

// The parts of a caching allocator that all devices share.
namespace shardsim {

class Gpu;

/// The capacity that serves a request: at least 64 bytes, and at most a quarter more than asked.
[[nodiscard]] std::size_t block_capacity(std::size_t size_bytes);

/// A GPU's memory, or the host's, which is aligned to 64 bytes or, if it is large, to a huge page.
class Block {
 public:
  explicit Block(std::size_t capacity, std::shared_ptr<Gpu> gpu = nullptr);
  Block(const Block&) = delete;
  Block& operator=(const Block&) = delete;
  ~Block();

  [[nodiscard]] std::byte* data() const { return data_; }
  [[nodiscard]] std::size_t capacity() const { return capacity_; }
  [[nodiscard]] const std::shared_ptr<Gpu>& gpu() const { return gpu_; }
  /// Lets AddressSanitizer report an access beyond the first `size_bytes` of the host's.
  void fence_off_after(std::size_t size_bytes) const;

 private:
  std::byte* data_;
  std::size_t capacity_;
  std::shared_ptr<Gpu> gpu_;
};

/// The blocks of one stream. They may come back from any thread, and after the stream has gone.
class BlockCache {
 public:
  /// However sizes vary, blocks in use and cached take no more than this many times the most that
  /// was ever in use, plus the allowance.
  struct Limit {
    std::size_t peak_multiple = 1;
    std::size_t allowance_bytes = 0;
  };
  /// Gets a block that leaves the cache, which work in flight may still be using.
  using Retire = std::function<void(std::shared_ptr<Block>)>;

  explicit BlockCache(Limit limit, std::shared_ptr<Gpu> gpu = nullptr)
      : limit_(limit), gpu_(std::move(gpu)) {}

  /// The fitting block that came back last, or a new one.
  [[nodiscard]] std::shared_ptr<Block> take(std::size_t size_bytes, const Retire& retire);
  void give_back(std::shared_ptr<Block> block);
  /// Frees what is cached or comes back later. Requires that the stream's work has passed.
  void close();

 private:
  struct Entry {
    std::shared_ptr<Block> block;
    std::uint64_t order = 0;
  };

  std::shared_ptr<Block> remove_oldest();

  std::mutex mutex_;
  Limit limit_;
  std::shared_ptr<Gpu> gpu_;
  std::map<std::size_t, std::vector<Entry>> bins_;
  std::size_t cached_bytes_ = 0;
  std::size_t used_bytes_ = 0;
  std::size_t peak_bytes_ = 0;
  std::uint64_t returned_count_ = 0;
  bool is_closed_ = false;
};

/// Gives `block` back to `cache` when the last copy of the result is dropped.
[[nodiscard]] std::shared_ptr<void> give_back_later(std::shared_ptr<BlockCache> cache,
                                                    std::shared_ptr<Block> block);

}  // namespace shardsim
