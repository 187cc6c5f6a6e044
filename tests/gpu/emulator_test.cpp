// clang-format off
#include "shardsim/runtime/simt/prelude.h"
#include "shardsim/kernels/cuda/launch.cuh"
// clang-format on

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <numeric>
#include <set>

#include "shardsim/checks/judge/judge.h"
#include "shardsim/device/host_work.h"
#include "shardsim/kernels/row_store.h"
#include "shardsim/runtime/simt/emulated_gpu.h"
#include "shardsim/runtime/simulation.h"
#include "shardsim/scenario/format/format.h"

namespace shardsim::on_emulator {
namespace {

using testing::AllOf;
using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;
using Ints = Span<int>;
using IntKernel = void (*)(Ints);

void with_launcher(std::uint64_t seed, const std::function<void(Launcher&)>& body) {
  const std::unique_ptr<GpuQueue> queue = sim::make_emulated_gpu(seed)->create_queue();
  Launcher launcher(*queue);
  body(launcher);
}

/// What the kernel leaves in an array of zeros, one for each thread.
std::vector<int> result_of(IntKernel kernel, Grid grid, std::uint64_t seed = 0) {
  std::vector<int> result;
  with_launcher(seed, [&](Launcher& gpu) {
    const Ints values = gpu.scratch<int>(grid.blocks * grid.threads);
    gpu.fill_bytes(values, 0);
    gpu.launch("tried", kernel, grid, values);
    result = gpu.read(values);
  });
  return result;
}

int own_thread() { return static_cast<int>(threadIdx.x); }

void expect_fault(IntKernel kernel, Grid grid, const testing::Matcher<std::string>& message) {
  for (std::uint64_t seed = 0; seed < 8; ++seed) {
    EXPECT_THAT([&] { result_of(kernel, grid, seed); },
                testing::ThrowsMessage<sim::KernelFault>(message))
        << "seed " << seed;
  }
}

TEST(FaultyKernel, an_access_past_a_span_names_kernel_block_and_thread) {
  expect_fault([](Ints out) { out.store(blockIdx.x * blockDim.x + threadIdx.x + 1, 1); }, {3, 40},
               "kernel tried, block 2, thread 39: out-of-bounds access: it writes element 120 of a "
               "span of 120");
  expect_fault([](Ints in) { static_cast<void>(in.load(own_thread() - 1)); }, {1, 8},
               HasSubstr("thread 0: out-of-bounds access: it reads element -1"));
  expect_fault([](Ints in) { static_cast<void>(in.load_pack<4>(4)); }, {1, 7},
               HasSubstr("reads 4 elements from element 4 of a span of 7"));
  expect_fault([](Ints in) { static_cast<void>(in.part(2, 7)); }, {1, 8},
               HasSubstr("out-of-bounds access: 7 elements from element 2"));
}

TEST(FaultyKernel, a_span_cannot_reach_beyond_the_gpus_memory) {
  expect_fault([](Ints out) { Ints(out.data(), 9).store(own_thread() + 1, 1); }, {1, 8},
               AllOf(HasSubstr("thread 7"), HasSubstr("not in the GPU's memory")));
  static int on_host = 0;
  expect_fault([](Ints /*unused*/) { Ints(&on_host, 1).store(0, 1); }, {1, 1},
               HasSubstr("not in the GPU's memory"));
  EXPECT_EQ(on_host, 0);
}

TEST(FaultyKernel, a_misaligned_pack_is_caught) {
  expect_fault([](Ints out) { out.store_pack<4>(2, {}); }, {1, 8},
               AllOf(HasSubstr("misaligned access"), HasSubstr("8 bytes past a multiple of 16")));
}

template <bool kWaitsForWrites, bool kWaitsForReads>
__global__ void reverse_twice(Ints out) {
  __shared__ Shared<int, 64> tile;
  int value = own_thread();
  for (int round = 0; round < 2; ++round) {
    tile.store(threadIdx.x, value);
    if (kWaitsForWrites) __syncthreads();
    value = tile.load(63 - threadIdx.x) + 1;
    if (kWaitsForReads) __syncthreads();
  }
  out.store(blockIdx.x * 64 + threadIdx.x, value - own_thread());
}

TEST(FaultyKernel, either_missing_barrier_is_caught_on_every_seed) {
  EXPECT_THAT(result_of(reverse_twice<true, true>, {3, 64}), Each(2));
  expect_fault(reverse_twice<true, false>, {1, 64}, HasSubstr("shared-memory race"));
  expect_fault(reverse_twice<false, true>, {1, 64}, HasSubstr("unset shared memory"));
}

TEST(FaultyKernel, a_race_is_caught_even_if_every_order_gives_one_result) {
  expect_fault(
      [](Ints /*unused*/) {
        __shared__ Shared<int, 1> flag;
        if (threadIdx.x % 32 == 0) flag.span().store(0, 1);
      },
      {1, 64}, AllOf(HasSubstr("shared-memory race"), HasSubstr("thread 32")));
  expect_fault(
      [](Ints /*unused*/) {
        __shared__ Shared<int, 1> count;
        if (threadIdx.x == 0) count.store(0, 0);
        __syncthreads();
        static_cast<void>(threadIdx.x == 0 ? count.load(0) : count.atomic_add(0, 0));
      },
      {1, 2}, AllOf(HasSubstr("shared-memory race"), HasSubstr("atomically updates")));
}

template <bool kWaits>
__global__ void pass_through_global_memory(Ints out) {
  if (threadIdx.x == 0) out.store(0, 7);
  if (kWaits) __syncthreads();
  if (threadIdx.x == 40) out.store(0, out.load(0) + 1);
}

TEST(FaultyKernel, a_race_in_global_memory_is_caught_within_and_between_blocks) {
  const auto is_race = HasSubstr("global-memory race");
  EXPECT_EQ(result_of(pass_through_global_memory<true>, {1, 64})[0], 8);
  expect_fault(pass_through_global_memory<false>, {1, 64}, is_race);
  expect_fault(pass_through_global_memory<true>, {2, 64}, is_race);
  expect_fault([](Ints out) { out.store(threadIdx.x / 2, 1); }, {1, 2}, is_race);
}

TEST(FaultyKernel, a_write_races_with_an_earlier_read) {
  expect_fault(
      [](Ints /*unused*/) {
        __shared__ Shared<int, 1> cell;
        if (threadIdx.x == 0) cell.store(0, 1);
        __syncthreads();
        const int seen = __shfl_sync(0b11, cell.load(0), 1);
        if (threadIdx.x == 0) cell.store(0, seen + 1);
      },
      {1, 2}, HasSubstr("it writes element 0 of a shared array of 1, which thread 1 reads"));
}

// Lane 0 writes and lane 2 reads.
template <unsigned kFirstMask, unsigned kSecondMask>
__global__ void hand_over(Ints out) {
  __shared__ Shared<int, 1> cell;
  if (threadIdx.x == 0) cell.store(0, 7);
  static_cast<void>(__shfl_sync(kFullWarp, 0, 0));
  if ((kFirstMask >> threadIdx.x & 1U) != 0) __syncwarp(kFirstMask);
  if ((kSecondMask >> threadIdx.x & 1U) != 0) __syncwarp(kSecondMask);
  if (threadIdx.x == 2) out.store(0, cell.load(0));
}

TEST(FaultyKernel, only_a_chain_of_warp_barriers_orders_two_lanes) {
  EXPECT_EQ((result_of(hand_over<kFullWarp, 0>, {1, 32})[0]), 7);
  EXPECT_EQ((result_of(hand_over<0b011, 0b110>, {1, 32})[0]), 7);
  for (const IntKernel kernel : {hand_over<0, 0>, hand_over<0b110, 0b011>}) {
    expect_fault(kernel, {1, 32},
                 HasSubstr("thread 2: shared-memory race: it reads element 0 of a shared array of "
                           "1, which thread 0 writes"));
  }
}

TEST(FaultyKernel, shared_memory_starts_unset_in_every_block_and_has_bounds) {
  expect_fault(
      [](Ints out) {
        __shared__ Shared<int, 4> tile;
        if (blockIdx.x != 1) tile.store(3, 1);
        out.store(blockIdx.x, tile.load(3));
      },
      {3, 1}, HasSubstr("block 1, thread 0: read of unset shared memory: it reads element 3"));
  expect_fault(
      [](Ints /*unused*/) {
        __shared__ Shared<int, 4> tile;
        tile.store(threadIdx.x, 1);
      },
      {1, 5}, HasSubstr("thread 4: out-of-bounds access: it writes element 4 of a shared array"));
}

__global__ void leave_before_barrier(Ints /*unused*/) {
  if (threadIdx.x == 37) return;
  __syncthreads();
}

TEST(FaultyKernel, a_barrier_that_not_all_threads_reach_is_caught) {
  expect_fault(leave_before_barrier, {2, 64},
               AllOf(HasSubstr("divergent barrier"), HasSubstr("thread 37 has returned")));
  expect_fault(
      [](Ints /*unused*/) {
        if (threadIdx.x < 32) __syncthreads();
        if (threadIdx.x >= 32) __syncthreads();
      },
      {1, 64}, HasSubstr("divergent barrier: it is at the one at line"));
}

TEST(FaultyKernel, a_shuffle_that_not_all_its_lanes_reach_is_caught) {
  const IntKernel all_but_five = [](Ints /*unused*/) {
    if (threadIdx.x != 5) static_cast<void>(__shfl_sync(kFullWarp, 1, 0));
    __syncthreads();
  };
  expect_fault(all_but_five, {1, 32},
               AllOf(HasSubstr("divergent shuffle"), HasSubstr("thread 5 waits at the barrier")));
  expect_fault(all_but_five, {1, 4}, HasSubstr("thread 4 is beyond the block"));
  expect_fault([](Ints /*unused*/) { __syncwarp(threadIdx.x == 0 ? 0b11 : 0b111); }, {1, 3},
               AllOf(HasSubstr("divergent warp barrier"), HasSubstr("with mask 0x00000007")));
  expect_fault([](Ints /*unused*/) { static_cast<void>(__ballot_sync(1, 1)); }, {1, 2},
               HasSubstr("thread 1: illegal vote"));
  expect_fault([](Ints /*unused*/) { static_cast<void>(__shfl_sync(1, 1, 0, 3)); }, {1, 1},
               HasSubstr("width 3"));
}

TEST(FaultyKernel, an_illegal_shape_is_refused_and_an_empty_one_does_nothing) {
  const IntKernel store = [](Ints out) { out.store(0, 1); };
  with_launcher(0, [&](Launcher& gpu) {
    for (const Grid grid :
         {Grid{1, 0}, Grid{1, 1025}, Grid{-1, 32}, Grid{1LL << 31, 32}, Grid{1, 32, 65536}}) {
      EXPECT_THAT([&] { gpu.launch("tried", store, grid, {}); },
                  testing::ThrowsMessage<InvariantError>(HasSubstr("tried: illegal launch")));
    }
    EXPECT_NO_THROW(gpu.launch("tried", store, gpu.grid_for(0), {}));
  });
}

TEST(FaultyKernel, the_host_may_not_use_a_span_or_copy_outside_the_gpu) {
  with_launcher(0, [](Launcher& gpu) {
    const Ints values = gpu.scratch<int>(4);
    std::vector<int> on_host(4);
    EXPECT_THROW(values.store(0, 1), InvariantError);
    gpu.copy(values, Ints(on_host.data(), 4));
    EXPECT_THROW(gpu.wait(), sim::KernelFault);
    EXPECT_THROW(gpu.copy(values.part(0, 3), values.part(1, 3)), sim::KernelFault);
  });
}

TEST(FaultyKernel, in_a_simulation_it_is_a_finding_of_the_check_that_it_breaks) {
  const auto finding_of = [](IntKernel kernel) {
    const sim::RuntimeReport report =
        sim::simulate({.gpu = sim::make_emulated_gpu(0)}, [&](sim::RankContext& rank) {
          const auto stream = rank.device().create_stream("main");
          enqueue(*stream, {.label = "try"}, [&](Launcher& gpu) {
            gpu.launch("tried", kernel, {1, 64}, gpu.scratch<int>(1));
          });
        });
    const sim::Scenario scenario = sim::load_scenario("fixtures/scenarios/mch-light.toml");
    const sim::Finding finding = sim::Judge(scenario, {}).finish(report).findings.at(0);
    return finding.check + ": " + finding.message;
  };
  EXPECT_THAT(finding_of(reverse_twice<true, true>),
              HasSubstr(R"(shape-invariants: rank 0, in "try" on stream "main": kernel tried)"));
  EXPECT_THAT(finding_of(reverse_twice<true, false>), HasSubstr("happens-before: "));
  EXPECT_THAT(finding_of(leave_before_barrier), HasSubstr("no-deadlock: "));
}

__global__ void increment(Ints values) { values.store(0, values.load(0) + 1); }

/// Runs `body` as work that declares its operand in no way, as a read, and as a write.
template <typename Make, typename Body>
std::vector<std::string> failures_by_declaration(const std::shared_ptr<Gpu>& gpu, Make make,
                                                 Body body) {
  std::vector<std::string> messages;
  for (std::vector<Region> Work::*list : {decltype(&Work::reads)(), &Work::reads, &Work::writes}) {
    const sim::RuntimeReport report = sim::simulate({.gpu = gpu}, [&](sim::RankContext& rank) {
      const auto stream = rank.device().create_stream("main");
      auto operand = make(*stream);
      Work work{.label = "try"};
      if (list != nullptr) work.*list = {operand.region()};
      body(*stream, std::move(work), operand);
      stream->synchronize();
    });
    messages.push_back(report.failure ? report.failure->message : "");
  }
  return messages;
}

TEST(UndeclaredUse, of_a_tensor_by_a_kernel_or_a_copy_is_caught) {
  const auto make = [](Stream& stream) { return upload(stream, std::vector{1}, "counter"); };
  const auto launch = [](Stream& stream, Work work, const Tensor<int>& tensor) {
    enqueue(stream, std::move(work), [values = span_of(tensor)](Launcher& gpu) {
      gpu.launch("increment", increment, {1, 1}, values);
    });
  };
  const auto copy = [](Stream& stream, Work work, const Tensor<int>& tensor) {
    enqueue(stream, std::move(work), [values = span_of(tensor)](Launcher& gpu) {
      gpu.fill_bytes(values, gpu.read(values)[0]);
    });
  };
  const auto expected =
      ElementsAre(HasSubstr(R"(it reads "counter", which is not among the work's operands)"),
                  HasSubstr(R"(it writes "counter", which is not among the work's writes)"), "");
  EXPECT_THAT(failures_by_declaration(sim::make_emulated_gpu(0), make, launch), expected);
  EXPECT_THAT(failures_by_declaration(sim::make_emulated_gpu(0), make, copy), expected);
}

TEST(UndeclaredUse, of_a_tables_rows_is_caught_on_any_device) {
  const TableConfig table{.name = "t", .num_embeddings = 4, .embedding_dim = 4};
  const auto make = [&](Stream& stream) { return RowStore(stream, {}, table, {0, 4}, {0, 4}); };
  const auto rewrite = [](Stream& stream, Work work, RowStore& store) {
    enqueue_on_host(stream, std::move(work), [&](HostAccess& /*host*/) {
      store.write(store.read(std::vector<std::int64_t>{2}));
    });
  };
  for (const auto& gpu : {std::shared_ptr<Gpu>(), sim::make_emulated_gpu(0)}) {
    EXPECT_THAT(
        failures_by_declaration(gpu, make, rewrite),
        ElementsAre(HasSubstr(R"(reads "table rows")"), HasSubstr(R"(writes "table rows")"), ""));
  }
}

// The expected lanes follow the rules of CUDA's programming guide, for two groups of four.
TEST(Emulator, shuffles_stay_within_their_groups) {
  const auto lanes = [](IntKernel kernel) { return result_of(kernel, {1, 8}); };
  EXPECT_THAT(lanes([](Ints o) { o.store(threadIdx.x, __shfl_sync(255, own_thread(), 6, 4)); }),
              ElementsAre(2, 2, 2, 2, 6, 6, 6, 6));
  EXPECT_THAT(lanes([](Ints o) { o.store(threadIdx.x, __shfl_up_sync(255, own_thread(), 2, 4)); }),
              ElementsAre(0, 1, 0, 1, 4, 5, 4, 5));
  EXPECT_THAT(
      lanes([](Ints o) { o.store(threadIdx.x, __shfl_down_sync(255, own_thread(), 1, 4)); }),
      ElementsAre(1, 2, 3, 3, 5, 6, 7, 7));
  EXPECT_THAT(lanes([](Ints o) { o.store(threadIdx.x, __shfl_xor_sync(255, own_thread(), 5, 4)); }),
              ElementsAre(0, 1, 2, 3, 1, 0, 3, 2));
  EXPECT_THAT(lanes([](Ints o) {
                o.store(threadIdx.x, std::isnan(__shfl_down_sync(255, 1.0, 6)) ? 1 : 0);
              }),
              ElementsAre(0, 0, 1, 1, 1, 1, 1, 1));
}

TEST(Emulator, teams_of_one_warp_vote_apart) {
  const IntKernel vote = [](Ints out) {
    const unsigned team = threadIdx.x < 2 ? 0b0011 : 0b1100;
    const unsigned odd = __ballot_sync(team, own_thread() % 2);
    const unsigned alike = __match_any_sync(0b1111, threadIdx.x == 1 ? 5 : 6);
    const int all = __all_sync(team, own_thread());
    out.store(threadIdx.x, static_cast<int>(odd * 1000 + alike * 10) + all);
  };
  EXPECT_THAT(result_of(vote, {1, 4}), ElementsAre(2130, 2020, 8131, 8131));
}

TEST(Emulator, the_seed_decides_the_order_of_blocks_warps_and_lanes) {
  const IntKernel take_tickets = [](Ints out) {
    const int own = static_cast<int>(blockIdx.x * blockDim.x + threadIdx.x);
    if (own > 0) out.store(own, out.atomic_add(0, 1));
  };
  std::set<std::int64_t> first_warps;
  std::set<std::int64_t> first_lanes;
  for (std::uint64_t seed = 0; seed < 40; ++seed) {
    const std::vector<int> tickets = result_of(take_tickets, {2, 64}, seed);
    ASSERT_EQ(tickets, result_of(take_tickets, {2, 64}, seed));
    ASSERT_EQ(std::set(tickets.begin(), tickets.end()).size(), 128);
    const auto first = std::ranges::find(tickets, 0) - tickets.begin();
    first_warps.insert(first / 32);
    first_lanes.insert(first % 32);
  }
  EXPECT_EQ(first_warps.size(), 4);
  EXPECT_GT(first_lanes.size(), 10);
}

TEST(Emulator, a_command_does_not_run_until_the_host_waits) {
  with_launcher(0, [](Launcher& gpu) {
    const Ints out = gpu.scratch<int>(1);
    gpu.launch("tried", IntKernel([](Ints to) { to.store(0, 1); }), {1, 1}, out);
    EXPECT_NE(*backend::reach(out.data()), 1);
    gpu.wait();
    EXPECT_EQ(*backend::reach(out.data()), 1);
  });
}

__global__ void count_visits(Ints by_thread, Ints by_warp, FirstFault fault) {
  for (const std::int64_t i : thread_items(by_thread.size())) {
    by_thread.atomic_add(i, 1);
    if (i % 100 == 99) fault.report(i);
  }
  for (const std::int64_t i : warp_items(by_warp.size())) by_warp.atomic_add(i, 1);
}

TEST(Launcher, strides_reach_each_item_once_and_the_least_fault_is_kept) {
  for (const std::int64_t count : {1, 33, 257, 5000}) {
    with_launcher(count, [&](Launcher& gpu) {
      const Ints visits = gpu.scratch<int>(count + 20);
      gpu.fill_bytes(visits, 0);
      const FirstFault fault = gpu.watch();
      gpu.launch("count_visits", count_visits, gpu.grid_for(count), visits.part(0, count),
                 visits.part(count, 20), fault);
      EXPECT_THAT(gpu.read(visits.part(0, count)), Each(1));
      EXPECT_THAT(gpu.read(visits.part(count, 20)), Each(32));
      EXPECT_EQ(gpu.first(fault).value_or(-1), count < 100 ? -1 : 99);
    });
  }
}

TEST(Launcher, the_sort_is_stable_on_the_low_bits_and_the_scan_works_in_place) {
  with_launcher(0, [](Launcher& gpu) {
    const auto keys = gpu.scratch<std::uint64_t>(4);
    const auto values = gpu.scratch<std::int64_t>(4);
    const auto unsorted = gpu.upload(std::vector<std::int64_t>{1, 2, 3, 4});
    gpu.sort_pairs(gpu.upload(std::vector<std::uint64_t>{7, 4, 3, 1}), keys, unsorted, values, 2);
    EXPECT_THAT(gpu.read(keys), ElementsAre(4, 1, 7, 3));
    gpu.exclusive_sum(values, values);
    EXPECT_THAT(gpu.read(values), ElementsAre(0, 2, 6, 7));
    EXPECT_THROW(gpu.sort_pairs(keys, keys, unsorted, values), sim::KernelFault);
  });
}

}  // namespace
}  // namespace shardsim::on_emulator
