#pragma once

#include <cstddef>
#include <memory>

namespace shardsim {

class Gpu;

/// Uninitialised memory for rows, aligned to a cache line. A large block of the host's asks for
/// huge pages, because reads of random rows otherwise miss the TLB nearly every time.
class RowMemory {
 public:
  RowMemory() = default;
  /// Throws std::bad_alloc.
  explicit RowMemory(std::size_t size_bytes, const std::shared_ptr<Gpu>& gpu = nullptr);

  [[nodiscard]] std::byte* data() const { return data_.get(); }

 private:
  struct Free {
    std::shared_ptr<Gpu> gpu;
    std::size_t size_bytes;

    void operator()(std::byte* data) const;
  };

  std::unique_ptr<std::byte, Free> data_;
};

[[nodiscard]] std::size_t physical_memory_bytes();

}  // namespace shardsim
