#include "shardsim/runtime/simt/emulated_gpu.h"

#include <fmt/core.h>

#include <atomic>
#include <cstring>
#include <thread>
#include <vector>

#include "shardsim/kernels/row_memory.h"
#include "shardsim/runtime/simt/machine.h"
#include "shardsim/runtime/simt/prelude.h"

namespace shardsim::sim {
namespace {

class PassedMark final : public GpuMark {
 public:
  bool has_passed() const override { return true; }
  void await() const override {}
};

void require_device_bytes(const char* command, const void* data, std::size_t size_bytes) {
  if (simt::find_allocation(reinterpret_cast<std::uintptr_t>(data), size_bytes)) return;
  throw KernelFault(
      fmt::format("{} of {} bytes is not within a block of the GPU's memory", command, size_bytes));
}

class EmulatedQueue final : public GpuQueue {
 public:
  explicit EmulatedQueue(Random order) : order_(order) {}

  void run(const char* name, Grid grid, const std::function<void()>& kernel) {
    defer([=, order = draw()] { simt::run_grid(name, grid, order, kernel); });
  }

  // What stands in for a library does its work at once.
  void* native() override {
    drain();
    return nullptr;
  }
  // So few that even small inputs make threads stride, as large ones do on a GPU.
  std::int64_t filling_block_count() override { return 1 + draw().below(6); }

  std::byte* scratch(std::size_t size_bytes) override {
    std::byte* const data = scratch_.emplace_back(size_bytes, simt::device_memory()).data();
    if (size_bytes > 0) std::memset(data, kUnsetByte, size_bytes);
    return data;
  }
  void release_scratch() override {
    drain();
    scratch_.clear();
  }

  void fill(void* to, std::uint8_t byte, std::size_t size_bytes) override {
    if (size_bytes == 0) return;
    defer([=] {
      require_device_bytes("a fill", to, size_bytes);
      std::memset(to, byte, size_bytes);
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
      require_device_bytes("the source of a copy", from, size_bytes);
      require_device_bytes("the target of a copy", to, size_bytes);
      std::memcpy(to, from, size_bytes);
    });
  }

  void upload(void* to, const void* from, std::size_t size_bytes) override {
    if (size_bytes == 0) return;
    defer([to, bytes = std::string(static_cast<const char*>(from), size_bytes)] {
      require_device_bytes("the target of a copy", to, bytes.size());
      std::memcpy(to, bytes.data(), bytes.size());
    });
  }

  void download(void* to, const void* from, std::size_t size_bytes) override {
    if (size_bytes == 0) return;
    drain();
    require_device_bytes("the source of a copy", from, size_bytes);
    std::memcpy(to, from, size_bytes);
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
  void defer(std::function<void()> command) {
    giver_ = std::this_thread::get_id();
    pending_.push_back(std::move(command));
  }
  Random draw() { return order_.at(draw_count_++); }

  Random order_;
  std::int64_t draw_count_ = 0;
  std::vector<std::function<void()>> pending_;
  std::atomic<std::thread::id> giver_;
  std::vector<RowMemory> scratch_;
  std::shared_ptr<const GpuMark> mark_ = std::make_shared<PassedMark>();
};

class EmulatedGpu final : public Gpu {
 public:
  explicit EmulatedGpu(std::uint64_t seed) : order_(seed) {}

  std::string name() const override { return "emulator"; }
  std::pmr::memory_resource* memory() override { return simt::device_memory(); }
  std::unique_ptr<GpuQueue> create_queue() override {
    return std::make_unique<EmulatedQueue>(order_.at(queue_count_++));
  }

 private:
  Random order_;
  std::atomic<std::int64_t> queue_count_ = 0;
};

}  // namespace

std::shared_ptr<Gpu> make_emulated_gpu(std::uint64_t seed) {
  return std::make_shared<EmulatedGpu>(seed);
}

}  // namespace shardsim::sim

void shardsim::on_emulator::backend::run_kernel(GpuQueue& queue, const char* name, Grid grid,
                                                const std::function<void()>& kernel) {
  auto* const emulated = dynamic_cast<sim::EmulatedQueue*>(&queue);
  if (emulated == nullptr) throw InvariantError("an emulated kernel needs an emulated GPU");
  emulated->run(name, grid, kernel);
}
