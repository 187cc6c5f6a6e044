#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <type_traits>
#include <utility>
#include <vector>

#include "shardsim/device/device.h"

// Work that the host does on any device, such as observing or saving.
namespace shardsim {

/// How such work reaches the tensors that it declares: in place, or through copies of a GPU's.
class HostAccess {
 public:
  /// Without a GPU, for memory that is the host's.
  explicit HostAccess(Gpu* gpu) : gpu_(gpu) {}

  /// Valid until the work ends.
  template <typename T>
  [[nodiscard]] std::span<const T> read(std::span<T> values) {
    if (gpu_ == nullptr) return values;
    return {static_cast<const T*>(fetch(values.data(), values.size_bytes(), nullptr)),
            values.size()};
  }
  /// The same, and what is changed goes back when the work ends.
  template <typename T>
  [[nodiscard]] std::span<T> modify(std::span<T> values) {
    if (gpu_ == nullptr) return values;
    return {static_cast<T*>(fetch(values.data(), values.size_bytes(), values.data())),
            values.size()};
  }
  template <typename T>
  [[nodiscard]] std::vector<std::remove_const_t<T>> copy_of(std::span<T> values) {
    const std::span<const T> own = read(values);
    return {own.begin(), own.end()};
  }

  void write_back();

 private:
  struct Copy {
    std::vector<std::byte> bytes;
    void* target;
  };

  void* fetch(const void* from, std::size_t size_bytes, void* target);

  Gpu* gpu_;
  std::vector<Copy> copies_;
};

/// The GPU that has the regions which the work declares, or null.
[[nodiscard]] std::shared_ptr<Gpu> gpu_of(const Work& work);

/// Enqueues `work`, which runs `body(HostAccess&)`.
template <typename Body>
void enqueue_on_host(Stream& stream, Work work, Body body) {
  work.copies_operands = true;
  work.run = [gpu = gpu_of(work), body = std::move(body)]() mutable {
    HostAccess host(gpu.get());
    body(host);
    host.write_back();
  };
  stream.enqueue(std::move(work));
}

}  // namespace shardsim
