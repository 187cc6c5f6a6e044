#include <gmock/gmock.h>

#include <cstring>
#include <deque>
#include <mutex>
#include <numeric>

#include "shardsim/device/host_work.h"
#include "shardsim/device/tensor.h"
#include "shardsim/runtime/simt/emulated_gpu.h"
#include "tests/gpu/gpu_test.h"

namespace shardsim {
namespace {

using Bytes = Tensor<std::uint8_t>;

// The emulator finishes each piece of work before the next, which would hide a missing wait. This
// is the other extreme that CUDA allows: a command runs only when something waits for it.
class LazyQueue final : public GpuQueue {
 public:
  void* native() override { return nullptr; }
  std::int64_t filling_block_count() override { return 1; }
  std::byte* scratch(std::size_t /*size_bytes*/) override { throw std::bad_alloc(); }
  void release_scratch() override {}
  void make_current() override {}
  GpuFaultSlot fault_slot() override { return {nullptr, &fault_}; }

  void fill(void* to, std::uint8_t byte, std::size_t size_bytes) override {
    push([=] { std::memset(to, byte, size_bytes); });
  }
  void copy(void* to, const void* from, std::size_t size_bytes) override {
    push([=] { std::memcpy(to, from, size_bytes); });
  }
  void upload(void* to, const void* from, std::size_t size_bytes) override {
    push([to, bytes = std::string(static_cast<const char*>(from), size_bytes)] {
      bytes.copy(static_cast<char*>(to), bytes.size());
    });
  }
  void download(void* to, const void* from, std::size_t size_bytes) override {
    copy(to, from, size_bytes);
    drain();
  }

  std::shared_ptr<const GpuMark> mark() override {
    const std::lock_guard lock(mutex());
    return std::make_shared<Mark>(commands_, commands_->done + count_of(commands_->pending));
  }
  void follow(const GpuMark& mark) override {
    push([mark = dynamic_cast<const Mark&>(mark)] { mark.await(); });
  }
  void drain() override { mark()->await(); }

 private:
  struct Commands {
    std::deque<std::function<void()>> pending;
    std::int64_t done = 0;
  };
  struct Mark final : GpuMark {
    Mark(std::shared_ptr<Commands> of, std::int64_t at) : commands(std::move(of)), position(at) {}

    bool has_passed() const override {
      const std::lock_guard lock(mutex());
      return commands->done >= position;
    }
    void await() const override {
      const std::lock_guard lock(mutex());
      for (; !has_passed(); ++commands->done, commands->pending.pop_front()) {
        commands->pending.front()();
      }
    }

    std::shared_ptr<Commands> commands;
    std::int64_t position;
  };

  static std::recursive_mutex& mutex() {
    static std::recursive_mutex shared;
    return shared;
  }
  void push(std::function<void()> command) {
    const std::lock_guard lock(mutex());
    commands_->pending.push_back(std::move(command));
  }

  std::shared_ptr<Commands> commands_ = std::make_shared<Commands>();
  GpuFault fault_;
};

class LazyGpu final : public Gpu {
 public:
  std::string name() const override { return "lazy"; }
  const GpuKernels& kernels() const override { throw InvariantError("it has no kernels"); }
  std::size_t free_bytes() override { return SIZE_MAX; }
  std::byte* allocate(std::size_t size_bytes) override { return new std::byte[size_bytes]; }
  void deallocate(std::byte* data, std::size_t /*size_bytes*/) noexcept override { delete[] data; }
  std::unique_ptr<GpuQueue> create_queue() override { return std::make_unique<LazyQueue>(); }
};

void launch_fill(Stream& stream, const Bytes& bytes, std::uint8_t value) {
  stream.enqueue({.launch = [to = bytes.span(), value](GpuQueue& queue) {
    queue.fill(to.data(), value, to.size());
  }});
}

class GpuStreams : public GpuTest {
 protected:
  /// Calls `check(one, other)` with two streams of the device. Where that is emulated, it calls it
  /// again for a lazy GPU, with threads and without.
  void on_two_streams(const std::function<void(Stream&, Stream&)>& check) const {
    const auto on = [&](Device& any) { check(*any.create_stream("a"), *any.create_stream("b")); };
    on(device());
    if (GetParam() == sim::ComputeDevice::Cuda) return;
    for (const CpuStreams mode : {CpuStreams::Inline, CpuStreams::Threaded}) {
      on(*make_gpu_device(std::make_shared<LazyGpu>(), {DeviceKind::Cuda, 0}, mode));
    }
  }
};

TEST_P(GpuStreams, copies_of_any_size_come_back_whole) {
  const auto stream = device().create_stream("main");
  // The last is more than the pinned memory that one copy may take.
  for (const std::size_t size : {0, 1, 20'000, 2'200'000}) {
    std::vector<std::int64_t> values(size);
    std::iota(values.begin(), values.end(), 5);
    EXPECT_TRUE(download(*stream, upload(*stream, values, "values").to(*stream)) == values) << size;
  }
}

TEST_P(GpuStreams, host_work_and_launches_see_each_other) {
  on_two_streams([](Stream& stream, Stream& /*other*/) {
    const Bytes bytes(stream, 100, "bytes");
    launch_fill(stream, bytes, 3);
    enqueue_on_host(stream, {.writes = {bytes.region()}}, [all = bytes.span()](HostAccess& host) {
      for (std::uint8_t& value : host.modify(all)) value *= 2;
    });
    EXPECT_THAT(download(stream, bytes.to(stream)), testing::Each(6));
  });
}

TEST_P(GpuStreams, a_wait_orders_two_streams) {
  on_two_streams([](Stream& one, Stream& other) {
    const Bytes bytes(one, 100, "bytes");
    bytes.record_stream(other);
    launch_fill(one, bytes, 9);
    other.wait_for(one, "fill");
    EXPECT_THAT(download(other, bytes), testing::Each(9));
  });
}

TEST_P(GpuStreams, memory_is_not_reused_before_a_recorded_stream_is_done_with_it) {
  on_two_streams([](Stream& one, Stream& other) {
    Bytes bytes(one, 100, "bytes");
    launch_fill(one, bytes, 1);
    other.wait_for(one, "fill");
    bytes.record_stream(other);
    const Bytes copy = bytes.to(other);
    bytes = {};
    launch_fill(one, Bytes(one, 100, "next"), 2);
    one.synchronize();
    EXPECT_THAT(download(other, copy), testing::Each(1));
  });
}

TEST(GpuStream, what_a_launch_captured_lives_until_its_commands_are_done) {
  const auto stream =
      make_gpu_device(std::make_shared<LazyGpu>(), {}, CpuStreams::Inline)->create_stream("main");
  auto state = std::make_shared<std::uint8_t>(0);
  const std::weak_ptr<std::uint8_t> watcher = state;
  stream->enqueue(
      {.launch = [state = std::move(state)](GpuQueue& queue) { queue.fill(state.get(), 1, 1); }});
  EXPECT_FALSE(watcher.expired());
  stream->synchronize();
  EXPECT_TRUE(watcher.expired());
}

TEST_P(GpuStreams, an_error_stops_its_stream_and_those_that_wait_for_it) {
  const auto one = device().create_stream("one");
  const auto other = device().create_stream("other");
  bool went_on = false;
  one->enqueue({.launch = [](GpuQueue& /*queue*/) { throw InputError("bad id", "Mend it."); }});
  other->wait_for(*one, "one");
  for (Stream* stream : {one.get(), other.get()}) {
    stream->enqueue({.run = [&] { went_on = true; }});
    EXPECT_THROW(stream->synchronize(), InputError);
  }
  EXPECT_FALSE(went_on);
}

TEST_P(GpuStreams, a_cpus_kernel_is_refused_a_gpus_tensors) {
  const auto stream = device().create_stream("main");
  const Tensor<float> values(*stream, 4, "values");
  EXPECT_THAT([&] { Parts().exchange_kernel->fill(*stream, values, 1); },
              testing::ThrowsMessage<InvariantError>(testing::HasSubstr("is a CPU's work")));
}

SHARDSIM_ON_GPUS(GpuStreams);

TEST(EmulatedMemoryDeathTest, the_host_can_neither_read_nor_write_it) {
  const auto stream =
      make_gpu_device(sim::make_emulated_gpu(0), {}, CpuStreams::Inline)->create_stream("main");
  const Bytes bytes = upload(*stream, std::vector<std::uint8_t>{5}, "bytes");
  ASSERT_THAT(download(*stream, bytes), testing::ElementsAre(5));
  volatile std::uint8_t* const byte = bytes.span().data();
  EXPECT_DEATH(static_cast<void>(*byte == 5), "");
  EXPECT_DEATH(*byte = 6, "");
  // Not even from a launch, or from work that keeps quiet about its operands.
  EXPECT_DEATH(stream->enqueue({.launch = [=](GpuQueue& /*queue*/) { *byte = 6; }}), "");
  EXPECT_DEATH(stream->enqueue({.run = [=] { *byte = 6; }}), "");
}

TEST(GpuStream, a_cpu_stream_refuses_a_launch) {
  const auto stream = make_cpu_device()->create_stream("main");
  EXPECT_THROW(launch_fill(*stream, Bytes(*stream, 1, "byte"), 1), InvariantError);
}

}  // namespace
}  // namespace shardsim
