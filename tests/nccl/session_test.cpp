// The real CUDA device and NCCL session, over stand-ins for the CUDA runtime and for NCCL.
#include <gmock/gmock.h>

#include <filesystem>
#include <set>
#include <sstream>
#include <thread>

#include "shardsim/comm/communicator.h"
#include "shardsim/comm/nccl_session.h"
#include "shardsim/core/random.h"
#include "shardsim/kernels/gpu_sum.h"
#include "shardsim/runtime/simt/emulated_gpu.h"
#include "shardsim/runtime/simt/machine.h"
#include "tests/comm/collective_examples.h"
#include "tests/mpi/job_harness.h"
#include "tests/nccl/steady_step.h"
#include "tests/stand_ins/cuda_runtime.h"
#include "tests/stand_ins/nccl/stand_in.h"
#include "tests/support/scratch_folder.h"

namespace shardsim::test {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

void add_as_a_command(GpuQueue& queue, ElementType type, std::byte* sums, const std::byte* terms,
                      std::size_t size_bytes) {
  cuda_stand_in::enqueue(queue.native(), [=] {
    add_elements(type, sim::simt::reach(sums), sim::simt::reach(terms), size_bytes);
    return true;
  });
}

std::unique_ptr<Stream> stream_of(const std::shared_ptr<Gpu>& gpu) {
  return make_gpu_device(gpu)->create_stream("stream");
}

TEST(CudaOverStandIn, orders_copies_across_streams_and_gives_everything_back) {
  {
    const auto gpu = open_cuda_gpu(2);
    const std::array streams = {stream_of(gpu), stream_of(gpu)};
    // Many small uploads lap the pinned buffer, and a large one goes in pieces.
    std::vector<Tensor<int>> tensors;
    std::vector<std::vector<int>> values;
    for (int i = 0; i < 40; ++i) {
      values.emplace_back(i == 39 ? 4'300'000 : 1000, i).back() = -i;
      tensors.push_back(upload(*streams[0], values.back(), "values"));
      tensors.back().record_stream(*streams[1]);
    }
    streams[1]->wait_for(*streams[0], "uploads");
    for (int i = 0; i < 40; ++i) EXPECT_TRUE(download(*streams[1], tensors[i]) == values[i]) << i;
  }
  EXPECT_EQ(cuda_stand_in::open_handle_count(), 0);
}

TEST(CudaOverStandIn, a_command_is_late_until_someone_waits) {
  const auto gpu = open_cuda_gpu(0);
  const auto queue = gpu->create_queue();
  std::byte* const byte = queue->scratch(1);
  queue->fill(byte, 7, 1);
  const auto copy = queue->start_download(byte, 1);
  const auto mark = queue->mark();
  EXPECT_NE(copy[0], std::byte{7});
  mark->await();
  EXPECT_EQ(copy[0], std::byte{7});
}

TEST(CudaOverStandIn, errors_are_named) {
  EXPECT_THAT([] { return open_cuda_gpu(cuda_stand_in::kGpuCount); },
              ThrowsMessage<EnvironmentError>(HasSubstr("there is no GPU 3")));
  const auto stream = stream_of(open_cuda_gpu(0));
  cuda_stand_in::set_sticky_error(cudaErrorIllegalAddress);
  EXPECT_THAT([&] { stream->synchronize(); },
              ThrowsMessage<InvariantError>(HasSubstr("cudaErrorIllegalAddress")));
  cuda_stand_in::set_sticky_error(cudaSuccess);
}

TEST(GpuSum, equals_the_hosts_for_every_type) {
  constexpr std::size_t kBytes = std::size_t{8} * 301;
  const auto gpu = sim::make_emulated_gpu(1);
  const auto queue = gpu->create_queue();
  using enum ElementType;
  for (const ElementType type : {Byte, Int32, Int64, Fp16, Bf16, Fp32, Fp64}) {
    std::vector<std::byte> host(2 * kBytes);
    // With this bit clear in every byte, no float is infinite or NaN.
    for (std::size_t i = 0; i < host.size(); ++i) host[i] = std::byte(Random(i).bits() & 0xBFU);
    std::byte* const device = queue->scratch(host.size());
    queue->upload(device, host.data(), host.size());
    on_emulator::adder()(*queue, type, device, device + kBytes, kBytes);
    add_elements(type, host.data(), host.data() + kBytes, kBytes);
    std::vector<std::byte> result(host.size());
    queue->download(result.data(), device, result.size());
    EXPECT_TRUE(result == host) << static_cast<int>(type);
    queue->release_scratch();
  }
}

class NcclOverStandIns : public testing::Test {
 protected:
  using Program = std::function<void(MpiSession&, const NcclOptions&)>;

  void SetUp() override {
    try {
      require_mpi();
    } catch (const EnvironmentError& error) {
      GTEST_SKIP() << error.what();
    }
  }

  /// Returns the stand-in's log, sorted, and then what the ranks printed.
  static std::string run(std::int32_t rank_count, const char* fault, const Program& program,
                         std::chrono::seconds timeout = std::chrono::seconds(60)) {
    if (sim::is_under_mpi_launcher()) {
      run_job(rank_count, [&] {
        nccl_stand_in_set_launcher(cuda_stand_in::enqueue);
        program(*start_mpi({.timeout = timeout}), {.add = add_as_a_command});
      });
    }
    const ScratchFolder folder;
    const std::string library =
        std::filesystem::path(sim::current_executable()).replace_filename("libnccl_stand_in.so");
    const ScopedVariable variables[] = {{"SHARDSIM_NCCL_LIBRARY", library.c_str()},
                                        {"NCCL_STAND_IN_FOLDER", folder.path().c_str()},
                                        {"NCCL_STAND_IN_FAULT", fault}};
    const JobOutcome outcome = run_job(rank_count, nullptr);
    expect_clean(outcome);
    std::istringstream log(contents_of(folder.path("log")));
    std::multiset<std::string> lines;
    for (std::string line; std::getline(log, line);) lines.insert(line);
    std::string sorted;
    for (const std::string& line : lines) sorted += line + "; ";
    return sorted + "|" + outcome.output;
  }
};

TEST_F(NcclOverStandIns, collectives_deliver_in_the_world_and_in_subgroups) {
  const auto program = [](MpiSession& mpi, const NcclOptions& options) {
    const auto nccl = start_nccl(mpi, options);
    const auto stream = stream_of(nccl->gpu());
    EXPECT_EQ(examples::wrong_collectives(nccl->world(), *stream), "");
    EXPECT_EQ(examples::wrong_collectives(*examples::same_parity(nccl->world()), *stream), "");
    const auto host = make_cpu_device()->create_stream("host");
    EXPECT_THAT([&] { examples::broadcast_delivers(nccl->world(), *host); },
                ThrowsMessage<InvariantError>(HasSubstr("not on the GPU")));
  };
  EXPECT_THAT(run(3, "", program),
              testing::StartsWith("destroyed rank 0; destroyed rank 1; destroyed rank 2; |"));
}

TEST_F(NcclOverStandIns, streams_that_run_in_opposite_orders_launch_in_the_programs) {
  const auto program = [](MpiSession& mpi, const NcclOptions& options) {
    const auto nccl = start_nccl(mpi, options);
    Communicator& world = nccl->world();
    const std::array groups = {world.subgroup({0, 1}, "a"), world.subgroup({0, 1}, "b")};
    const std::array streams = {stream_of(nccl->gpu()), stream_of(nccl->gpu())};
    std::array<Tensor<int>, 2> sums;
    for (const int i : {0, 1})
      sums[i] = upload(*streams[i], std::vector<int>(9 + i, i + 1), "sums");
    for (int round = 0; round < 20; ++round) {
      streams[(world.rank() + round) % 2]->enqueue(
          {.run = [] { std::this_thread::sleep_for(std::chrono::milliseconds(2)); }});
      for (const int i : {0, 1}) {
        groups[i]->enqueue(*streams[i], {.kind = CollectiveKind::AllReduce,
                                         .type = ElementType::Int32,
                                         .send = sums[i].region(),
                                         .receive = sums[i].region()});
      }
    }
    for (const int i : {0, 1}) {
      EXPECT_EQ(download(*streams[i], sums[i]), std::vector<int>(9 + i, (i + 1) << 20));
    }
  };
  EXPECT_THAT(run(2, "", program), testing::StartsWith("destroyed rank 0; destroyed rank 1; |"));
}

TEST_F(NcclOverStandIns, a_steady_step_waits_once_for_the_splits) {
  const auto program = [](MpiSession& mpi, NcclOptions options) {
    options.open_gpu = open_stand_in_gpu;
    const auto nccl = start_nccl(mpi, options);
    const cuda_stand_in::Calls calls =
        calls_of_a_steady_step(every_kind_of_table(true), nccl->world(), nccl->gpu(), mpi.world());
    EXPECT_EQ(calls.waits, 1);
    EXPECT_EQ(calls.allocations, 0);
  };
  EXPECT_THAT(run(2, "", program), testing::StartsWith("destroyed rank 0; destroyed rank 1; |"));
}

TEST_F(NcclOverStandIns, wrong_counts_never_reach_nccl) {
  const auto program = [](MpiSession& mpi, const NcclOptions& options) {
    const auto nccl = start_nccl(mpi, options);
    const Rank other = 1 - mpi.world().rank();
    EXPECT_THAT(
        [&] {
          examples::exchange_ids(nccl->world(), *stream_of(nccl->gpu()), CollectiveKind::AllToAll,
                                 {1, 2}, {{other, 1, 2}}, {{other, 1, 2 + other}});
        },
        ThrowsMessage<CollectiveMismatchError>(HasSubstr("to rank 0, which expects 3")));
  };
  // A launch would meet the injected error instead.
  EXPECT_THAT(run(2, "error 0 1", program),
              testing::StartsWith("aborted rank 0; aborted rank 1; |"));
}

TEST_F(NcclOverStandIns, an_asynchronous_error_aborts_every_rank_with_its_cause) {
  const auto program = [](MpiSession& mpi, const NcclOptions& options) {
    const auto nccl = start_nccl(mpi, options);
    EXPECT_THAT([&] { examples::wrong_collectives(nccl->world(), *stream_of(nccl->gpu())); },
                ThrowsMessage<std::runtime_error>(HasSubstr("an injected fault")));
  };
  EXPECT_THAT(run(3, "error 1 2", program),
              testing::StartsWith("aborted rank 0; aborted rank 1; aborted rank 2; |"));
}

TEST_F(NcclOverStandIns, a_kernel_that_never_ends_is_aborted_at_the_timeout) {
  const auto program = [](MpiSession& mpi, const NcclOptions& options) {
    const auto nccl = start_nccl(mpi, options);
    EXPECT_THAT([&] { examples::all_to_all_delivers(nccl->world(), *stream_of(nccl->gpu())); },
                ThrowsMessage<RankLostError>(HasSubstr(R"(the GPUs' part of all-to-all "ids")")));
  };
  EXPECT_THAT(run(2, "stall 1 1", program, std::chrono::seconds(2)),
              testing::StartsWith("aborted rank 0; aborted rank 1; |"));
}

TEST_F(NcclOverStandIns, a_failed_start_is_aborted) {
  const auto program = [](MpiSession& mpi, const NcclOptions& options) {
    EXPECT_THAT([&] { return start_nccl(mpi, options); },
                ThrowsMessage<std::runtime_error>(HasSubstr("an injected fault")));
  };
  EXPECT_THAT(run(2, "error 1 0", program),
              testing::StartsWith("aborted rank 0; aborted rank 1; |"));
}

TEST_F(NcclOverStandIns, each_rank_needs_a_gpu_among_those_that_it_sees) {
  const auto program = [](MpiSession& mpi, NcclOptions options) {
    options.gpu_ids.resize(1);
    EXPECT_THAT([&] { return start_nccl(mpi, options); },
                ThrowsMessage<EnvironmentError>(HasSubstr("this machine has 1 for 2")));
    // As under cgroups, each rank sees a GPU of its own as the first, and no variable says so.
    cuda_stand_in::set_first_visible_gpu(mpi.world().rank());
    options.gpu_ids = {cuda_gpu_ids().front()};
    start_nccl(mpi, options).reset();
  };
  EXPECT_THAT(run(2, "", program), testing::StartsWith("destroyed rank 0; destroyed rank 1; |"));
}

TEST_F(NcclOverStandIns, ranks_that_may_share_a_gpu_tell_nccl_of_different_machines) {
  const auto program = [](MpiSession& mpi, NcclOptions options) {
    options.gpu_ids.resize(1);
    ::setenv("SHARDSIM_SHARE_GPUS", "0", 1);
    EXPECT_THROW(static_cast<void>(start_nccl(mpi, options)), EnvironmentError);
    ::setenv("SHARDSIM_SHARE_GPUS", "1", 1);
    start_nccl(mpi, options).reset();
    EXPECT_THAT(cuda_stand_in::take_contexts(), testing::ElementsAre(0));
    EXPECT_STREQ(std::getenv("NCCL_HOSTID"), std::to_string(mpi.world().rank()).c_str());
  };
  EXPECT_THAT(run(2, "", program), testing::StartsWith("destroyed rank 0; destroyed rank 1; |"));
}

TEST_F(NcclOverStandIns, a_rank_leaves_a_gpu_to_one_that_sees_no_other_and_touches_only_its_own) {
  const auto program = [](MpiSession& mpi, NcclOptions options) {
    options.gpu_ids.resize(2 - mpi.world().rank());
    start_nccl(mpi, options).reset();
    EXPECT_THAT(cuda_stand_in::take_contexts(), testing::ElementsAre(1 - mpi.world().rank()));
  };
  EXPECT_THAT(run(2, "", program), testing::StartsWith("destroyed rank 0; destroyed rank 1; |"));
}

}  // namespace
}  // namespace shardsim::test
