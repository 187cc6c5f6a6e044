#include <cmath>
#include <set>

#include "shardsim/core/half.h"
#include "tests/runtime/schedules.h"

namespace shardsim::sim {
namespace {

void fill(Stream& stream, const Tensor<float>& tensor, float value) {
  stream.enqueue({.label = "fill",
                  .writes = {tensor.region()},
                  .run = [to = tensor.span(), value] { std::ranges::fill(to, value); },
                  .step = 4});
}

void scan(Stream& stream, const Tensor<float>& tensor, float value) {
  stream.enqueue(
      {.label = "scan", .reads = {tensor.region()}, .run = [from = tensor.span(), value] {
         for (const float element : from) EXPECT_EQ(element, value);
       }});
}

using PairProgram = std::function<void(Stream& main, Stream& side)>;

StreamProgram with_side_stream(const PairProgram& program) {
  return [program](RankContext& rank, Stream& main) {
    program(main, *rank.device().create_stream("side"));
  };
}

RuntimeFailure expect_race(const PairProgram& program) {
  return expect_fails(FailureKind::Race, ranks(1), with_side_stream(program));
}

void hand_over(Stream& main, Stream& side, bool is_recorded) {
  for (const float step : {1.0F, 2.0F, 3.0F}) {
    const Tensor<float> batch(main, 8, "batch");
    fill(main, batch, step);
    side.wait_for(main, "filled");
    if (is_recorded) batch.record_stream(side);
    scan(side, batch, step);
  }
}

TEST(Races, a_hand_over_needs_its_wait) {
  const auto program = with_side_stream([](Stream& a, Stream& b) { hand_over(a, b, true); });
  SimulationOptions options = ranks(1);
  options.dropped_waits = {"another"};
  expect_passes(options, program);
  EXPECT_EQ(run_once(options, program).ordered_accesses, 6);

  options.dropped_waits = {"filled"};
  const RuntimeFailure race = expect_fails(FailureKind::Race, options, program);
  EXPECT_EQ(race.message,
            R"(rank 0: "scan" on stream "side" reads "batch" at bytes 0 to 32, which "fill" of )"
            R"(step 4 on stream "main" writes, and nothing orders the two)");
  EXPECT_EQ(race.step, 4);
}

TEST(Races, a_hand_over_needs_record_stream) {
  EXPECT_EQ(expect_race([](Stream& a, Stream& b) { hand_over(a, b, false); }).message,
            R"(rank 0: "fill" of step 4 on stream "main" writes "batch" in memory that may be )"
            R"(that of the freed "batch", which "scan" on stream "side" still reads: )"
            R"(record_stream was not called for that stream)");
}

TEST(Races, a_wait_before_the_reuse_does_for_record_stream) {
  expect_passes(ranks(1), with_side_stream([](Stream& main, Stream& side) {
                  for (const float step : {1.0F, 2.0F}) {
                    main.wait_for(side, "scanned");
                    const Tensor<float> batch(main, 8, "batch");
                    fill(main, batch, step);
                    side.wait_for(main, "filled");
                    scan(side, batch, step);
                  }
                }));
}

TEST(Races, another_stream_must_wait_before_it_first_uses_reused_memory) {
  const RuntimeFailure race = expect_race([](Stream& main, Stream& side) {
    fill(main, Tensor<float>(main, 8, "old"), 1);
    const Tensor<float> fresh(main, 8, "fresh");
    fresh.record_stream(side);
    fill(side, fresh, 2);
  });
  EXPECT_THAT(race.message, testing::HasSubstr("no wait for that stream"));
}

TEST(Races, are_judged_by_byte_and_reads_may_share) {
  const auto program = [](std::int64_t overlap) {
    return [overlap](Stream& main, Stream& side) {
      const Tensor<float> both(main, 8, "both");
      fill(main, both, 0);
      main.synchronize();
      scan(main, both.slice({0, 2}), 0);
      scan(side, both.slice({0, 2}), 0);
      fill(main, both.slice({2, 5 + overlap}), 1);
      for (int i = 0; i < 20; ++i) scan(main, both.slice({2, 3}), 1);
      fill(side, both.slice({5, 8}), 2);
    };
  };
  expect_passes(ranks(1), with_side_stream(program(0)));
  EXPECT_THAT(expect_race(program(1)).message, testing::HasSubstr("bytes 20 to 24"));
}

TEST(Races, an_event_orders_only_what_came_before_it) {
  const RuntimeFailure race = expect_race([](Stream& main, Stream& side) {
    const Tensor<float> weights(main, 8, "weights");
    fill(main, weights, 1);
    const auto filled = main.record();
    scan(main, weights, 1);
    main.synchronize(filled);
    side.wait(filled, "filled");
    fill(side, weights, 2);
  });
  EXPECT_THAT(race.message, testing::HasSubstr(R"("scan" on stream "main" reads)"));
}

TEST(Races, order_carries_through_a_third_stream_and_through_its_destruction) {
  expect_passes(ranks(2), [](RankContext& rank, Stream& main) {
    const Tensor<float> values(main, 8, "values");
    fill(main, values, 1);
    rank.device({DeviceKind::Cuda, 0}).create_stream("relay")->wait_for(main, "filled");
    scan(*rank.device().create_stream("side"), values, 1);
  });
}

TEST(SimulatedMemory, is_reused_and_reads_as_nan_until_written) {
  expect_passes(ranks(1), [](RankContext& /*rank*/, Stream& main) {
    const void* const address = upload(main, std::vector<float>(3, 1), "old").span().data();
    const Tensor<float> fresh(main, 3, "fresh");
    EXPECT_EQ(fresh.span().data(), address);
    EXPECT_TRUE(std::isnan(download(main, fresh)[2]));
    const std::uint16_t half = download(main, Tensor<std::uint16_t>(main, 1, "half"))[0];
    EXPECT_TRUE(std::isnan(from_fp16(half)) && std::isnan(from_bf16(half)));
    EXPECT_LT(download(main, Tensor<std::int64_t>(main, 1, "row"))[0], kNoRow);
  });
}

TEST(SimulatedMemory, work_beyond_its_buffer_never_runs) {
  const RuntimeFailure failure =
      expect_fails(FailureKind::RankError, ranks(1), [](RankContext& /*rank*/, Stream& main) {
        const auto memory = main.allocate(8, "short");
        main.enqueue({.writes = {{memory.get(), 4, 8}}, .run = [] { ADD_FAILURE(); }});
      });
  EXPECT_THROW(std::rethrow_exception(failure.error), ShapeError);
}

TEST(SimulatedMemory, a_write_just_past_a_tensors_end_is_caught) {
  for (const std::int64_t size : {3, 16}) {
    const RuntimeFailure failure =
        expect_fails(FailureKind::RankError, ranks(1), [&](RankContext& /*rank*/, Stream& main) {
          const Tensor<float> tensor(main, size, "short");
          // Under ASan, such a write would end the test before the simulator saw it.
          const auto overrun = [end = tensor.span().data() + size]()
              __attribute__((no_sanitize_address)) {
            *end = 1;
          };
          main.enqueue({.writes = {tensor.region()}, .run = overrun});
        });
    EXPECT_THROW(std::rethrow_exception(failure.error), ShapeError);
    EXPECT_NE(failure.message.find("byte " + std::to_string(4 * size)), std::string::npos);
  }
}

TEST(SimulatedMemory, streams_and_tensors_may_outlive_the_run) {
  std::unique_ptr<Stream> stream;
  Tensor<float> tensor;
  const RuntimeReport report = simulate(ranks(1), [&](RankContext& rank) {
    stream = rank.device().create_stream("kept");
    tensor = upload(*stream, std::vector<float>{3}, "kept");
  });
  EXPECT_FALSE(report.failure);
  EXPECT_EQ(tensor.span()[0], 3);
  EXPECT_THROW(stream->synchronize(), InvariantError);
}

TEST(Placement, a_kernel_may_not_use_the_host) {
  const auto program = [](RankContext& rank, Stream& main) {
    const auto batch = Tensor<float>::on_host(std::vector<float>{1}, "batch");
    scan(main, rank.communicator().rank() == 3 ? batch : batch.to(main), 1);
  };
  const RuntimeFailure failure =
      expect_fails(FailureKind::Misplacement, {.world = {4, 2}}, program);
  EXPECT_EQ(failure.message,
            R"(rank 3: "scan" on stream "main" runs on cpu:1, but its operand "batch" is on host)");
  EXPECT_EQ(run_once(ranks(3), program).placed_operands, 3);
}

TEST(Placement, only_a_transfer_may_use_another_device) {
  const auto program = [](bool is_copied) {
    return [is_copied](RankContext& rank, Stream& main) {
      const auto gpu = rank.device({DeviceKind::Cuda, 2}).create_stream("gpu");
      const auto shard = upload(*gpu, std::vector<float>{1}, "shard");
      main.wait_for(*gpu, "uploaded");
      scan(main, is_copied ? shard.to(main) : shard, 1);
    };
  };
  expect_passes(ranks(1), program(true));
  EXPECT_THAT(expect_fails(FailureKind::Misplacement, ranks(1), program(false)).message,
              testing::HasSubstr(R"(runs on cpu:0, but its operand "shard" is on cuda:2)"));
}

TEST(Placement, no_rank_may_use_the_memory_of_another) {
  Tensor<float> shared;
  const auto program = [&](RankContext& rank, Stream& main) {
    if (rank.communicator().rank() == 0) shared = Tensor<float>(main, 1, "shared");
    examples::barrier(rank.communicator(), main, "made");
    main.synchronize();
    if (rank.communicator().rank() == 1) download(main, shared).clear();
  };
  EXPECT_THAT(expect_fails(FailureKind::Misplacement, ranks(2), program).message,
              testing::HasSubstr("belongs to rank 0"));
}

TEST(Schedules, seeds_reach_every_order_of_two_streams_and_repeat) {
  const auto order_under = [](std::uint64_t seed) {
    std::string order;
    const RuntimeReport report =
        run_once({.schedule_seed = seed}, with_side_stream([&](Stream& main, Stream& side) {
                   for (int i = 0; i < 3; ++i) main.enqueue({.run = [&] { order += 'm'; }});
                   for (int i = 0; i < 3; ++i) side.enqueue({.run = [&] { order += 's'; }});
                 }));
    return std::pair(order, report.schedule_fingerprint);
  };
  std::set<std::string> orders;
  std::set<std::uint64_t> fingerprints;
  for (std::uint64_t seed = 0; seed < 600; ++seed) {
    const auto outcome = order_under(seed);
    ASSERT_EQ(order_under(seed), outcome);
    orders.insert(outcome.first);
    fingerprints.insert(outcome.second);
  }
  EXPECT_EQ(orders.size(), 20U);  // 6 choose 3.
  EXPECT_GE(fingerprints.size(), orders.size());
}

}  // namespace
}  // namespace shardsim::sim
