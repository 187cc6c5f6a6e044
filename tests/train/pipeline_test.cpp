// How pipelines treat their iterators. Their numbers are held to the oracle in tests/runner.
#include "shardsim/train/pipeline.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <chrono>
#include <future>

#include "shardsim/device/cpu_device.h"
#include "shardsim/runtime/simulation.h"
#include "shardsim/train/staged_pipeline.h"

namespace shardsim {
namespace {

using testing::ElementsAre;

constexpr int kEmptyBatch = -1;

// Batch k reads rows k and 0, and is labelled k.
BatchIterator numbered_batches(int first, int count, bool training = true, int* calls = nullptr) {
  return BatchIterator([=, next = first]() mutable -> std::optional<Batch> {
    if (calls != nullptr) ++*calls;
    if (next == first + count) return std::nullopt;
    Batch batch{.labels = {static_cast<float>(next)}, .training = training};
    batch.features.add("t", {{next++, 0}});
    return batch;
  });
}

// Its gradient is its input, so every output depends on all the updates before it.
class LoggingModel final : public DenseModel {
 public:
  std::vector<int> seen;
  std::vector<int> trained;
  std::vector<float> outputs;
  std::function<void(const StepInfo&)> during_forward = [](const StepInfo&) {};

  void forward(Stream& stream, const DeviceBatch& batch, const Embeddings& embeddings) override {
    stream.enqueue({.label = "log",
                    .reads = {batch.labels.region(), embeddings.values.region()},
                    .run = [this, step = batch.step, labels = batch.labels.span(),
                            values = embeddings.values.span()] {
                      during_forward(step);
                      seen.push_back(labels.empty() ? kEmptyBatch : static_cast<int>(labels[0]));
                      if (step.training) trained.push_back(seen.back());
                      outputs.insert(outputs.end(), values.begin(), values.end());
                    }});
  }

  Tensor<float> backward(Stream& /*stream*/, const DeviceBatch& /*batch*/,
                         const Embeddings& embeddings) override {
    return embeddings.values;
  }
};

struct PipelineRig {
  PipelineRig(PipelineType type, Device& device, Communicator& world, Observer* observer = nullptr)
      : main(device.create_stream("main")),
        embeddings({.tables = {{.name = "t",
                                .num_embeddings = 32,
                                .embedding_dim = 2,
                                .optimizer = {.learning_rate = 0.1F},
                                .sharding_type = ShardingType::RowWise,
                                .cache_load_factor = 0.1}}},
                   world, *main, {.observer = observer}),
        pipeline(make_pipeline({.type = type}, device, *main, world, embeddings, model)) {}

  int drain(BatchIterator batches) {
    int step_count = 0;
    while (pipeline->progress(batches)) ++step_count;
    EXPECT_FALSE(pipeline->progress(batches));
    main->synchronize();
    return step_count;
  }

  LoggingModel model;
  std::unique_ptr<Stream> main;
  ShardedEmbeddings embeddings;
  std::unique_ptr<TrainPipeline> pipeline;
};

class AnyPipeline : public testing::TestWithParam<PipelineType> {
 protected:
  static void on_two_ranks(const std::function<void(PipelineRig&, Rank)>& program) {
    for (std::uint64_t seed = 0; seed < 10; ++seed) {
      const auto report =
          sim::simulate({.world = {2, 2}, .schedule_seed = seed}, [&](sim::RankContext& rank) {
            PipelineRig rig(GetParam(), rank.device(), rank.communicator());
            program(rig, rank.communicator().rank());
          });
      ASSERT_FALSE(report.failure) << report.failure->message;
    }
  }
};

TEST_P(AnyPipeline, drains_restarts_and_never_polls_an_ended_loader) {
  on_two_ranks([](PipelineRig& rig, Rank) {
    int calls = 0;
    EXPECT_EQ(rig.drain(numbered_batches(0, 3, true, &calls)), 3);
    EXPECT_EQ(calls, 4);
    EXPECT_EQ(rig.drain(numbered_batches(0, 0)), 0);
    EXPECT_EQ(rig.drain(numbered_batches(10, 1)), 1);
    EXPECT_EQ(rig.drain(numbered_batches(20, 5)), 5);
    EXPECT_THAT(rig.model.seen, ElementsAre(0, 1, 2, 10, 20, 21, 22, 23, 24));
  });
}

TEST_P(AnyPipeline, never_trains_on_a_batch_that_was_queued_for_evaluation) {
  on_two_ranks([](PipelineRig& rig, Rank) {
    BatchIterator evaluation = numbered_batches(20, 8, false);
    EXPECT_TRUE(rig.pipeline->progress(evaluation));
    rig.drain(numbered_batches(0, 2));
    rig.drain(std::move(evaluation));
    EXPECT_THAT(rig.model.trained, ElementsAre(0, 1));
    EXPECT_THAT(rig.model.seen,
                testing::UnorderedElementsAre(0, 1, 20, 21, 22, 23, 24, 25, 26, 27));
    EXPECT_EQ(rig.embeddings.update_count(), 2);
  });
}

TEST_P(AnyPipeline, a_rank_that_runs_out_joins_with_empty_batches) {
  on_two_ranks([](PipelineRig& rig, Rank rank) {
    EXPECT_EQ(rig.drain(numbered_batches(0, rank == 0 ? 1 : 3)), 3);
    EXPECT_EQ(rig.model.seen,
              (rank == 0 ? std::vector{0, kEmptyBatch, kEmptyBatch} : std::vector{0, 1, 2}));
  });
}

TEST_P(AnyPipeline, gives_the_same_outputs_on_real_threads) {
  const auto outputs_with = [](CpuStreams streams, PipelineType type) {
    const auto device = make_cpu_device(streams);
    const auto world = make_single_rank_communicator();
    PipelineRig rig(type, *device, *world);
    for (int epoch = 0; epoch < 5; ++epoch) rig.drain(numbered_batches(0, 32));
    return rig.model.outputs;
  };
  const PipelineType like = GetParam() == PipelineType::SemiSync ? GetParam() : PipelineType::None;
  EXPECT_EQ(outputs_with(CpuStreams::Threaded, GetParam()), outputs_with(CpuStreams::Inline, like));
}

INSTANTIATE_TEST_SUITE_P(All, AnyPipeline,
                         testing::Values(PipelineType::None, PipelineType::Base,
                                         PipelineType::SparseDist, PipelineType::Prefetch,
                                         PipelineType::SemiSync, PipelineType::Staged));

class RoutingSignal final : public Observer {
 public:
  std::promise<void> second_batch_routed;

  void observe(Observation observation) override {
    const auto* batch = std::get_if<BatchReceived>(&observation);
    if (batch != nullptr && batch->info.step == 1) second_batch_routed.set_value();
  }
};

TEST(SparseDistPipeline, routes_the_next_batch_while_the_model_is_still_at_work) {
  RoutingSignal signal;
  const auto device = make_cpu_device(CpuStreams::Threaded);
  const auto world = make_single_rank_communicator();
  std::promise<void> host_returned;
  PipelineRig rig(PipelineType::SparseDist, *device, *world, &signal);
  // The first forward ends only after the second batch is routed and the host has left `progress`.
  rig.model.during_forward = [&](const StepInfo& step) {
    if (step.step != 0) return;
    constexpr std::chrono::seconds kHangLimit(60);
    EXPECT_EQ(signal.second_batch_routed.get_future().wait_for(kHangLimit),
              std::future_status::ready);
    EXPECT_EQ(host_returned.get_future().wait_for(kHangLimit), std::future_status::ready);
  };
  BatchIterator batches = numbered_batches(0, 2);
  EXPECT_TRUE(rig.pipeline->progress(batches));
  host_returned.set_value();
  rig.drain(std::move(batches));
  EXPECT_THAT(rig.model.seen, ElementsAre(0, 1));
}

TEST(PrefetchPipeline, keeps_the_cache_to_its_share_of_the_rows) {
  const auto device = make_cpu_device();
  const auto world = make_single_rank_communicator();
  PipelineRig rig(PipelineType::Prefetch, *device, *world);
  rig.drain(numbered_batches(0, 20));
  EXPECT_THAT(rig.embeddings.held_shards().at(0)->working_store()->held_rows(),
              ElementsAre(0, 18, 19));
}

TEST(EvalPipeline, trains_on_nothing) {
  const auto device = make_cpu_device();
  const auto world = make_single_rank_communicator();
  PipelineRig rig(PipelineType::Eval, *device, *world);
  EXPECT_EQ(rig.drain(numbered_batches(0, 4)), 4);
  EXPECT_EQ(rig.embeddings.update_count(), 0);
}

TEST(Pipeline, refuses_a_step_that_trains_on_one_rank_and_evaluates_on_another) {
  const auto report = sim::simulate({.world = {2, 2}}, [](sim::RankContext& rank) {
    PipelineRig rig(PipelineType::None, rank.device(), rank.communicator());
    rig.drain(numbered_batches(0, 1, rank.communicator().rank() == 0));
  });
  ASSERT_TRUE(report.failure);
  EXPECT_THAT(report.failure->message, testing::HasSubstr("trains on rank 0"));
}

TEST(StagedPipeline, a_flush_drains_the_queue_before_its_callback_and_then_refills) {
  const auto device = make_cpu_device();
  const auto world = make_single_rank_communicator();
  const auto main = device->create_stream("main");
  std::string log;
  const auto stage = [&](const std::string& name) {
    return PipelineStage{name, [&log, name](Stream&, InFlightBatch& step) {
                           log += name + std::to_string(step.batch.step.step) + " ";
                         }};
  };
  StagedPipeline pipeline(*device, *main, *world, {stage("a"), stage("b"), stage("c")});
  BatchIterator batches = numbered_batches(0, 4);
  EXPECT_TRUE(pipeline.progress(batches));
  pipeline.set_flush([&] { log += "flushed "; });
  while (pipeline.progress(batches)) log += "| ";
  EXPECT_EQ(log, "a0 b0 c0 a1 b1 a2 c1 b2 | c2 | flushed a3 b3 c3 | ");
}

}  // namespace
}  // namespace shardsim
