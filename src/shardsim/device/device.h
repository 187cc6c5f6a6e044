#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "shardsim/core/index.h"

// Memory, streams and events, with CUDA's rules on every device: work on one stream runs in order,
// work on two streams is unordered until one waits for an event of the other, and memory that the
// host lets go of can be handed out again at once to later work on the stream that allocated it.
//
// Labels are string literals. They name things in findings and traces.
namespace shardsim {

class Gpu;
class GpuQueue;
class Stream;

/// A block of uninitialised memory, aligned to 64 bytes. Dropping the last reference frees it in
/// stream order: work already enqueued on the allocating stream may go on using it.
class Allocation {
 public:
  Allocation(std::byte* data, std::size_t size_bytes, DeviceId device, const char* label)
      : data_(data), size_bytes_(size_bytes), device_(device), label_(label) {}
  Allocation(const Allocation&) = delete;
  Allocation& operator=(const Allocation&) = delete;
  virtual ~Allocation() = default;

  [[nodiscard]] std::byte* data() const { return data_; }
  [[nodiscard]] std::size_t size_bytes() const { return size_bytes_; }
  [[nodiscard]] DeviceId device() const { return device_; }
  [[nodiscard]] const char* label() const { return label_; }

  /// The GPU that has it. Null for memory that is the host's.
  [[nodiscard]] virtual std::shared_ptr<Gpu> gpu() const { return nullptr; }

  /// Keeps the block from being reused until the work that `stream` has when the block is freed is
  /// done. Needed before any stream but the allocating one uses it.
  virtual void record_stream(Stream& stream) = 0;
  /// Says that the state which this stands for is being used. A simulated device throws if that is
  /// by work which has not declared it.
  virtual void note_use(bool /*writes*/) const {}

 private:
  std::byte* data_;
  std::size_t size_bytes_;
  DeviceId device_;
  const char* label_;
};

/// Bytes of one allocation. It holds no reference, and one with no allocation is ignored.
struct Region {
  Allocation* allocation = nullptr;
  std::size_t offset_bytes = 0;
  std::size_t size_bytes = 0;
};

/// A kernel, copy or collective, with everything that it touches.
struct Work {
  const char* label = "";
  std::vector<Region> reads;
  std::vector<Region> writes;
  /// Captures plain pointers to the regions, as a kernel launch does, so it keeps none alive.
  std::function<void()> run;
  bool is_transfer = false;  ///< Its operands may be on the host or on other devices.
  std::int64_t step = -1;    ///< The batch that it belongs to, if known.
  /// What a GPU's stream does in place of `run`: it gives the queue commands, and need not wait.
  std::function<void(GpuQueue&)> launch;
  bool copies_operands = false;  ///< `run` touches no GPU's memory in place; see host_work.h.
};

/// `run`, for a stream that does not launch the work. Throws InvariantError if the work is only a
/// launch, or would touch a GPU's memory.
[[nodiscard]] std::function<void()> host_part_of(Work work);

/// A copy into a GPU's memory: from `host_memory`, which it keeps, or else from a GPU's.
[[nodiscard]] std::function<void(GpuQueue&)> launch_of_copy(
    void* to, const void* from, std::size_t size_bytes, std::shared_ptr<Allocation> host_memory);
/// What `GpuQueue::start_download` gives for a small copy. A large one would take too much pinned
/// memory, so it goes to `room()` before this returns, and the result is null.
[[nodiscard]] std::shared_ptr<const std::byte[]> download_from(GpuQueue& queue, const void* from,
                                                               std::size_t size_bytes,
                                                               const std::function<void*()>& room);

/// A point in one stream's order.
class Event {
 public:
  virtual ~Event() = default;
};

/// Used by one host thread. If work throws, the stream runs nothing more, and the exception comes
/// out of `enqueue` or of the next `synchronize` that depends on it.
class Stream {
 public:
  /// Waits for the work in flight.
  virtual ~Stream() = default;

  [[nodiscard]] virtual DeviceId device() const = 0;
  [[nodiscard]] virtual std::shared_ptr<Allocation> allocate(std::size_t size_bytes,
                                                             const char* label) = 0;
  virtual void enqueue(Work work) = 0;
  /// The point after all the work enqueued so far.
  [[nodiscard]] virtual std::shared_ptr<Event> record() = 0;
  /// Later work on this stream runs after `event`, which may be of another device of this rank.
  virtual void wait(const std::shared_ptr<Event>& event, const char* label) = 0;
  /// Blocks the host until `event`, one of this stream's, has passed.
  virtual void synchronize(const std::shared_ptr<Event>& event) = 0;

  void wait_for(Stream& other, const char* label) { wait(other.record(), label); }
  void synchronize() { synchronize(record()); }
};

class Device {
 public:
  virtual ~Device() = default;

  [[nodiscard]] virtual DeviceId id() const = 0;
  [[nodiscard]] virtual std::unique_ptr<Stream> create_stream(std::string name) = 0;
};

/// Null unless the stream's memory is a GPU's.
[[nodiscard]] std::shared_ptr<Gpu> gpu_of(Stream& stream);

/// Host memory, freed with its last reference.
[[nodiscard]] std::shared_ptr<Allocation> allocate_host(std::size_t size_bytes, const char* label);

}  // namespace shardsim
