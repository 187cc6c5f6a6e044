#include "shardsim/runtime/simt/emulated_gpu.h"

#include <fmt/core.h>

#include <atomic>
#include <cstring>
#include <deque>
#include <thread>
#include <vector>

#include "shardsim/runtime/simt/machine.h"
#include "shardsim/runtime/simt/prelude.h"

namespace shardsim::sim {
namespace {

class PassedMark final : public GpuMark {
 public:
  bool has_passed() const override { return true; }
  void await() const override {}
};

void require_device_bytes(const char* command, const void* data, std::size_t size_bytes,
                          bool writes) {
  if (simt::find_allocation(reinterpret_cast<std::uintptr_t>(data), size_bytes, writes)) return;
  throw KernelFault(
      fmt::format("{} of {} bytes is not within a block of the GPU's memory", command, size_bytes));
}

using simt::reach;

void (*foreign_launcher)(void* stream, std::function<void()> command) = nullptr;

/// Device memory that starts as `byte`.
class FilledBlock {
 public:
  FilledBlock(std::size_t size_bytes, std::uint8_t byte)
      : data_(simt::allocate_device(size_bytes)), size_bytes_(size_bytes) {
    std::memset(reach(data_), byte, size_bytes);
  }
  FilledBlock(const FilledBlock&) = delete;
  FilledBlock& operator=(const FilledBlock&) = delete;
  ~FilledBlock() { simt::free_device(data_, size_bytes_); }

  [[nodiscard]] std::byte* data() const { return data_; }

 private:
  std::byte* data_;
  std::size_t size_bytes_;
};

struct EmulatedFaults {
  FilledBlock is_taken{sizeof(std::uint32_t), 0};
  GpuFault fault;
};

class EmulatedQueue final : public GpuQueue {
 public:
  EmulatedQueue(Random order, std::shared_ptr<EmulatedFaults> faults)
      : order_(order), faults_(std::move(faults)) {}

  void defer(std::function<void()> command) {
    giver_ = std::this_thread::get_id();
    pending_.push_back(std::move(command));
  }
  Random draw() { return order_.at(draw_count_++); }

  GpuFaultSlot fault_slot() override {
    return {reinterpret_cast<std::uint32_t*>(faults_->is_taken.data()), &faults_->fault};
  }

  // What stands in for NCCL does its work at once.
  void* native() override {
    drain();
    return nullptr;
  }
  // So few that even small inputs make threads stride, as large ones do on a GPU.
  std::int64_t filling_block_count() override { return 1 + draw().below(6); }

  std::byte* scratch(std::size_t size_bytes) override {
    return size_bytes == 0 ? nullptr : scratch_.emplace_back(size_bytes, kUnsetByte).data();
  }
  void release_scratch() override {
    drain();
    scratch_.clear();
  }

  void fill(void* to, std::uint8_t byte, std::size_t size_bytes) override {
    if (size_bytes == 0) return;
    defer([=] {
      require_device_bytes("a fill", to, size_bytes, true);
      std::memset(reach(to), byte, size_bytes);
    });
  }

  void copy(void* to, const void* from, std::size_t size_bytes) override {
    if (size_bytes == 0) return;
    const auto target = reinterpret_cast<std::uintptr_t>(to);
    const auto source = reinterpret_cast<std::uintptr_t>(from);
    if (std::max(target, source) - std::min(target, source) < size_bytes) {
      throw KernelFault(fmt::format("a copy of {} bytes overlaps its source", size_bytes));
    }
    defer([=] {
      require_device_bytes("the source of a copy", from, size_bytes, false);
      require_device_bytes("the target of a copy", to, size_bytes, true);
      std::memcpy(reach(to), reach(from), size_bytes);
    });
  }

  void upload(void* to, const void* from, std::size_t size_bytes) override {
    if (size_bytes == 0) return;
    defer([to, bytes = std::string(static_cast<const char*>(from), size_bytes)] {
      require_device_bytes("the target of a copy", to, bytes.size(), true);
      std::memcpy(reach(to), bytes.data(), bytes.size());
    });
  }

  void download(void* to, const void* from, std::size_t size_bytes) override {
    if (size_bytes == 0) return;
    drain();
    require_device_bytes("the source of a copy", from, size_bytes, false);
    std::memcpy(to, reach(from), size_bytes);
  }

  std::shared_ptr<const GpuMark> mark() override {
    // Another thread asks only about finished work, which has left nothing pending.
    if (giver_ == std::this_thread::get_id()) drain();
    return mark_;
  }
  void follow(const GpuMark& /*mark*/) override {}
  void drain() override {
    giver_ = std::thread::id();
    for (const auto& command : std::exchange(pending_, {})) command();
  }
  void make_current() override {}

 private:
  Random order_;
  std::shared_ptr<EmulatedFaults> faults_;
  std::int64_t draw_count_ = 0;
  std::vector<std::function<void()>> pending_;
  std::atomic<std::thread::id> giver_;
  std::deque<FilledBlock> scratch_;
  std::shared_ptr<const GpuMark> mark_ = std::make_shared<PassedMark>();
};

class EmulatedGpu final : public Gpu {
 public:
  EmulatedGpu(std::uint64_t seed, std::size_t size_bytes) : order_(seed), size_bytes_(size_bytes) {}

  std::string name() const override { return "emulator"; }
  const GpuKernels& kernels() const override { return on_emulator::kernels(); }
  std::unique_ptr<GpuQueue> create_queue() override {
    return std::make_unique<EmulatedQueue>(order_.at(queue_count_++), faults_);
  }

  std::size_t free_bytes() override {
    return size_bytes_ - std::min(size_bytes_, used_bytes_.load());
  }
  std::byte* allocate(std::size_t size_bytes) override {
    if (size_bytes > free_bytes()) throw std::bad_alloc();
    std::byte* const data = simt::allocate_device(size_bytes);
    used_bytes_ += size_bytes;
    return data;
  }
  void deallocate(std::byte* data, std::size_t size_bytes) noexcept override {
    used_bytes_ -= size_bytes;
    simt::free_device(data, size_bytes);
  }

 private:
  Random order_;
  std::size_t size_bytes_;
  std::atomic<std::size_t> used_bytes_ = 0;
  std::atomic<std::int64_t> queue_count_ = 0;
  std::shared_ptr<EmulatedFaults> faults_ = std::make_shared<EmulatedFaults>();
};

}  // namespace

std::shared_ptr<Gpu> make_emulated_gpu(std::uint64_t seed, std::size_t size_bytes) {
  return std::make_shared<EmulatedGpu>(seed, size_bytes);
}

void set_foreign_launcher(void (*launch)(void* stream, std::function<void()> command)) {
  foreign_launcher = launch;
}

}  // namespace shardsim::sim

namespace shardsim::on_emulator::backend {

void run_command(GpuQueue& queue, std::function<void()> command) {
  if (auto* const emulated = dynamic_cast<sim::EmulatedQueue*>(&queue)) {
    return emulated->defer(std::move(command));
  }
  if (sim::foreign_launcher == nullptr) {
    throw InvariantError("an emulated kernel needs an emulated GPU");
  }
  sim::foreign_launcher(queue.native(), std::move(command));
}

void run_kernel(GpuQueue& queue, const char* name, Grid grid, const std::function<void()>& kernel) {
  auto* const emulated = dynamic_cast<sim::EmulatedQueue*>(&queue);
  const Random order = emulated != nullptr ? emulated->draw() : Random(0);
  run_command(queue, [=] { sim::simt::run_grid(name, grid, order, kernel); });
}

}  // namespace shardsim::on_emulator::backend
