#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <memory>
#include <span>
#include <type_traits>
#include <utility>
#include <vector>

#include "shardsim/core/error.h"
#include "shardsim/core/index.h"
#include "shardsim/device/device.h"

namespace shardsim {

/// Throws ShapeError unless `range` lies within `size` elements.
void require_within(const char* what, Range range, std::int64_t size);

/// A checked part of a span.
template <typename T>
[[nodiscard]] std::span<T> part_of(std::span<T> values, Range range) {
  require_within("operand", range, count_of(values));
  return values.subspan(range.begin, range.size());
}

template <typename T>
[[nodiscard]] std::vector<std::remove_const_t<T>> to_vector(std::span<T> values) {
  return {values.begin(), values.end()};
}

/// A flat array on a device. Copies and slices share the memory.
template <typename T>
class Tensor {
 public:
  Tensor() = default;
  /// Uninitialised, and ordered on `stream`.
  Tensor(Stream& stream, std::int64_t size, const char* label)
      : Tensor(stream.allocate(bytes_of(size), label), size) {}

  [[nodiscard]] static Tensor on_host(std::span<const T> values, const char* label) {
    Tensor tensor(allocate_host(values.size_bytes(), label), count_of(values));
    std::copy(values.begin(), values.end(), tensor.span().begin());
    return tensor;
  }

  [[nodiscard]] std::int64_t size() const { return size_; }
  [[nodiscard]] bool empty() const { return size_ == 0; }
  [[nodiscard]] DeviceId device() const { return memory_ ? memory_->device() : DeviceId{}; }
  [[nodiscard]] const char* label() const { return memory_ ? memory_->label() : "empty tensor"; }

  /// For work on a stream that declares `region()`. The host may use it only for host memory.
  [[nodiscard]] std::span<T> span() const {
    if (!memory_) return {};
    return {reinterpret_cast<T*>(memory_->data()) + offset_, static_cast<std::size_t>(size_)};
  }
  [[nodiscard]] Region region() const {
    return {memory_.get(), bytes_of(offset_), bytes_of(size_)};
  }

  [[nodiscard]] Tensor slice(Range range) const {
    require_within(label(), range, size_);
    Tensor part = *this;
    part.offset_ += range.begin;
    part.size_ = range.size();
    return part;
  }

  void record_stream(Stream& stream) const {
    if (memory_) memory_->record_stream(stream);
  }

  /// Enqueues a copy to the stream's device.
  [[nodiscard]] Tensor to(Stream& stream) const {
    if (!memory_) return {};
    Tensor copy(stream, size_, label());
    // Host memory has no stream to order its release, so the copy holds on to it.
    const auto host_memory = device().kind == DeviceKind::Host ? memory_ : nullptr;
    stream.enqueue({.label = "copy to device",
                    .reads = {region()},
                    .writes = {copy.region()},
                    .run = [host_memory, from = span(),
                            to = copy.span()] { std::copy(from.begin(), from.end(), to.begin()); },
                    .is_transfer = true,
                    .launch = launch_of_copy(copy.span().data(), span().data(), bytes_of(size_),
                                             host_memory)});
    return copy;
  }

 private:
  Tensor(std::shared_ptr<Allocation> memory, std::int64_t size)
      : memory_(std::move(memory)), size_(size) {}

  static std::size_t bytes_of(std::int64_t count) {
    SHARDSIM_ASSERT(count >= 0);
    return static_cast<std::size_t>(count) * sizeof(T);
  }

  std::shared_ptr<Allocation> memory_;
  std::int64_t offset_ = 0;
  std::int64_t size_ = 0;
};

/// Enqueues a copy of `values` to the stream's device.
template <typename T>
[[nodiscard]] Tensor<T> upload(Stream& stream, const std::vector<T>& values, const char* label) {
  return Tensor<T>::on_host(values, label).to(stream);
}

/// Enqueues a copy of some parts of a tensor of the stream's device, end to end.
template <typename T>
[[nodiscard]] Tensor<T> join(Stream& stream, const Tensor<T>& tensor, std::vector<Range> parts) {
  std::int64_t size = 0;
  for (const Range part : parts) {
    require_within(tensor.label(), part, tensor.size());
    size += part.size();
  }
  Tensor<T> joined(stream, size, tensor.label());
  const auto copy_with = [from = tensor.span().data(), to = joined.span().data(),
                          parts = std::move(parts)](const auto& copy) {
    T* next = to;
    for (const Range part : parts) {
      copy(next, from + part.begin, part.size() * sizeof(T));
      next += part.size();
    }
  };
  if (size == 0) return joined;
  stream.enqueue({.label = "join",
                  .reads = {tensor.region()},
                  .writes = {joined.region()},
                  .run =
                      [copy_with] {
                        copy_with([](void* to, const void* from, std::size_t size_bytes) {
                          std::memcpy(to, from, size_bytes);
                        });
                      },
                  .launch =
                      [copy_with](GpuQueue& queue) {
                        copy_with([&](void* to, const void* from, std::size_t size_bytes) {
                          launch_of_copy(to, from, size_bytes, nullptr)(queue);
                        });
                      }});
  return joined;
}

/// A copy to the host that is under way.
template <typename T>
class Download {
 public:
  Download() = default;
  Download(Stream& stream, const Tensor<T>& tensor)
      : stream_(&stream), copy_(std::make_shared<Copy>()), size_(tensor.size()) {
    stream.enqueue(
        {.label = "copy to host",
         .reads = {tensor.region()},
         .run = [from = tensor.span(), to = copy_] { to->values.assign(from.begin(), from.end()); },
         .is_transfer = true,
         .launch =
             [from = tensor.span(), to = copy_](GpuQueue& queue) {
               to->pinned = download_from(queue, from.data(), from.size_bytes(), [&] {
                 to->values.resize(from.size());
                 return to->values.data();
               });
             }});
    done_ = stream.record();
  }

  /// Blocks the host until the copy is done, and hands the values over. Call it once.
  [[nodiscard]] std::vector<T> take() {
    stream_->synchronize(done_);
    if (!copy_->pinned) return std::move(copy_->values);
    const auto* first = reinterpret_cast<const T*>(copy_->pinned.get());
    return std::vector<T>(first, first + size_);
  }

 private:
  struct Copy {
    std::vector<T> values;
    std::shared_ptr<const std::byte[]> pinned;  ///< In their place.
  };

  Stream* stream_ = nullptr;
  std::shared_ptr<Copy> copy_;
  std::int64_t size_ = 0;
  std::shared_ptr<Event> done_;
};

/// Blocks the host until the stream has produced `tensor`.
template <typename T>
[[nodiscard]] std::vector<T> download(Stream& stream, const Tensor<T>& tensor) {
  return Download<T>(stream, tensor).take();
}

/// Stands for state that lives outside tensors (a table, an id map) in what work reads and writes,
/// so that races on it and its placement are checked like any buffer's.
class StateToken {
 public:
  StateToken(Stream& stream, const char* label) : byte_(stream, 1, label) {}

  [[nodiscard]] Region region() const { return byte_.region(); }
  void record_stream(Stream& stream) const { byte_.record_stream(stream); }
  void note_read() const { region().allocation->note_use(false); }
  void note_write() const { region().allocation->note_use(true); }
  /// Where the state must lie for a GPU's kernels to reach it. Null if the device is not a GPU.
  [[nodiscard]] std::shared_ptr<Gpu> gpu() const { return byte_.region().allocation->gpu(); }

 private:
  Tensor<std::byte> byte_;
};

}  // namespace shardsim
