#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <utility>

// The parts of a caching allocator that devices in host memory share.
namespace shardsim {

/// The capacity that serves a request: at least 64 bytes, and at most a quarter more than asked.
[[nodiscard]] std::size_t block_capacity(std::size_t size_bytes);

/// Memory aligned to 64 bytes or, if it is large, to a huge page.
class Block {
 public:
  explicit Block(std::size_t capacity);
  Block(const Block&) = delete;
  Block& operator=(const Block&) = delete;
  ~Block();

  [[nodiscard]] std::byte* data() const { return data_; }
  [[nodiscard]] std::size_t capacity() const { return capacity_; }
  /// Lets AddressSanitizer report an access beyond the first `size_bytes`.
  void fence_off_after(std::size_t size_bytes) const;

 private:
  std::byte* data_;
  std::size_t capacity_;
};

/// Free blocks by capacity. It holds a bounded number of bytes however sizes vary.
template <typename CachedBlock>
class BlockCache {
 public:
  using Pointer = std::shared_ptr<CachedBlock>;

  /// The block of this capacity that was freed last, or null.
  [[nodiscard]] Pointer take(std::size_t capacity) {
    const auto bin = bins_.find(capacity);
    if (bin == bins_.end() || bin->second.empty()) return nullptr;
    Pointer block = std::move(bin->second.back().block);
    bin->second.pop_back();
    size_bytes_ -= capacity;
    return block;
  }

  void put(Pointer block) {
    const std::size_t capacity = block->capacity();
    size_bytes_ += capacity;
    bins_[capacity].push_back({std::move(block), ++put_count_});
  }

  /// The block that has lain here longest if more than `limit_bytes` are held, or null.
  [[nodiscard]] Pointer evict_beyond(std::size_t limit_bytes) {
    if (size_bytes_ <= limit_bytes) return nullptr;
    const auto age = [](const auto& bin) {
      return bin.second.empty() ? UINT64_MAX : bin.second.front().order;
    };
    auto& oldest = std::ranges::min_element(bins_, {}, age)->second;
    Pointer block = std::move(oldest.front().block);
    oldest.pop_front();
    size_bytes_ -= block->capacity();
    return block;
  }

 private:
  struct Entry {
    Pointer block;
    std::uint64_t order = 0;
  };

  std::map<std::size_t, std::deque<Entry>> bins_;
  std::size_t size_bytes_ = 0;
  std::uint64_t put_count_ = 0;
};

}  // namespace shardsim
