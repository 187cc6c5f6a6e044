#include "shardsim/verify/collection_parity.h"

#include <gmock/gmock.h>

#include "shardsim/embeddings.h"
#include "shardsim/scenario/format/format.h"
#include "shardsim/verify/bad_batches.h"
#include "shardsim/verify/own_stages.h"
#include "tests/support/scratch_folder.h"
#include "tests/verify/run_support.h"

namespace shardsim::sim {
namespace {

Scenario with_collection(const std::string& keys = "") {
  return parse_scenario(keys + R"(
    world_size = 3
    steps = 3
    optimizer = { type = "adam" }
    collection = { frozen_tables = ["still"] }
    tables = [
      { name = "moving", num_embeddings = 9, embedding_dim = 4, sharding_type = "row_wise" },
      { name = "still", num_embeddings = 5, embedding_dim = 2, weighted = true }])");
}

TEST(CollectionParity, holds_with_pretrained_files_of_many_forms_on_either_device) {
  for (int seed = 1; seed <= 24; ++seed) {
    const RunResult result =
        run_scenario(with_collection("seed = " + std::to_string(seed)),
                     {.device = seed > 20 ? ComputeDevice::CudaEmu : ComputeDevice::Cpu});
    EXPECT_TRUE(passes(result)) << seed;
    EXPECT_GT(check_named(result, kCollectionParity).compared, 0);
  }
}

TEST(CollectionParity, fails_if_one_output_is_not_that_of_the_verified_run) {
  const Scenario scenario = with_collection();
  Record record;
  ASSERT_TRUE(passes(run_scenario(scenario, {.record = &record})));
  record.steps[2].ranks[1][0].output.values.back() += 1;
  Verdict verdict;
  check_collection_parity(scenario, {}, record, verdict);
  ASSERT_EQ(verdict.findings.size(), 1);
  EXPECT_EQ(verdict.findings[0].check, kCollectionParity);
  EXPECT_EQ(verdict.findings[0].table, "moving");
  EXPECT_EQ(verdict.findings[0].ranks, std::vector{1});
}

TEST(CollectionParity, a_users_own_stages_hold_only_with_their_waits) {
  for (const std::string pipeline : {"none", "prefetch"}) {
    Scenario scenario = with_collection("eval_steps = [1]\npipeline = '" + pipeline + "'");
    scenario.steps = 5;
    EXPECT_TRUE(passes(run_scenario(scenario, {})));
    for (const std::string wait : {"splits wait for the last ids", "backward waits for gradients",
                                   "outputs wait for lookup"}) {
      const RunResult result = run_scenario(scenario, {.dropped_waits = {wait}});
      ASSERT_EQ(result.verdict.findings.size(), 1) << wait;
      EXPECT_EQ(result.verdict.findings[0].check, "happens-before");
    }
  }
}

std::string failure_of(const RankProgram& program) {
  const RuntimeReport report = simulate({.world = {3, 3}}, program);
  return report.failure ? report.failure->message : "";
}

std::string failure_of_stages(const ProgressFunction& progress) {
  Scenario scenario = with_collection();
  scenario.steps = 6;
  std::vector<StepInputs> steps;
  const std::unique_ptr<BatchLoader> loader = make_batch_loader(scenario);
  while (std::optional<StepInputs> step = loader->next()) steps.push_back(std::move(*step));
  return failure_of([&](RankContext& rank) {
    static_cast<void>(run_own_stages(rank, scenario, steps, progress));
  });
}

TEST(CollectionParity, a_users_own_stages_fail_if_the_pipeline_loses_anything) {
  using testing::HasSubstr;
  EXPECT_EQ(failure_of_stages(&StagedPipeline::progress), "");
  EXPECT_THAT(failure_of_stages([](StagedPipeline& pipeline, BatchIterator& batches) {
                static_cast<void>(batches.next());
                return pipeline.progress(batches);
              }),
              HasSubstr("too few or too many batches"));
  EXPECT_THAT(failure_of_stages([](StagedPipeline& pipeline, BatchIterator& batches) {
                std::optional<InFlightBatch> step = pipeline.progress(batches);
                if (step) step->batch.labels = step->batch.dense;
                return step;
              }),
              HasSubstr("other dense features, labels or clock"));
  EXPECT_THAT(failure_of_stages([](StagedPipeline&, BatchIterator&) { return std::nullopt; }),
              HasSubstr("ended early"));
  EXPECT_THAT(failure_of_stages([](StagedPipeline& pipeline, BatchIterator& batches) {
                std::optional<InFlightBatch> step = pipeline.progress(batches);
                if (step && step->batch.step.step == 1) pipeline.set_flush(nullptr);
                return step;
              }),
              HasSubstr("not ended its flush"));
}

TEST(CollectionParity, a_failed_load_must_be_refused_and_leave_no_changed_table_in_use) {
  const test::ScratchFolder folder;
  const auto failure_if = [&](bool refuses, float change) {
    return failure_of([&](RankContext& rank) {
      float weight = 0;
      check_failed_load(
          rank, folder.path(),
          [&](const std::string&) {
            weight += change;
            if (refuses) throw InputError("damaged", "");
          },
          [&] {
            return std::vector<Vectors>{{1, 1, {weight}}};
          });
    });
  };
  EXPECT_EQ(failure_if(true, 0), "");
  EXPECT_THAT(failure_if(false, 0), testing::HasSubstr("loaded a damaged file"));
  EXPECT_THAT(failure_if(true, 1), testing::HasSubstr("goes on with changed tables"));
}

TEST(CollectionParity, no_update_may_run_after_backward_has_returned) {
  std::atomic<std::int64_t> update_count = 3;
  const auto check_with = [&](std::int64_t late_count) {
    check_updates_are_over(update_count, [&] {
      update_count += late_count;
      return std::vector<Vectors>();
    });
  };
  EXPECT_NO_THROW(check_with(0));
  EXPECT_THROW(check_with(1), InvariantError);
}

TEST(CollectionParity, each_kind_of_bad_batch_must_be_refused_for_its_own_cause) {
  using testing::HasSubstr;
  JaggedBatch legal;
  legal.add("t", {{1, 2}, {}, {3}}, {{1, 1}, {}, {1}});
  const TableConfig plain{.name = "t", .num_embeddings = 9, .embedding_dim = 4};
  // The collection has `actual`, where the check is told of `promised`.
  const auto failure_if = [&](const TableConfig& promised, const TableConfig& actual) {
    return failure_of([&](RankContext&) {
      EmbeddingCollection tables({.tables = {actual}});
      check_bad_batches({promised}, legal, Flaws::All, Random(1),
                        [&](const JaggedBatch& bad) { static_cast<void>(tables.forward(bad)); });
    });
  };
  TableConfig lenient = plain;
  lenient.bounds_check = BoundsCheck::Modulo;
  TableConfig weighted = plain;
  weighted.weighted = true;
  TableConfig processed = plain;
  processed.feature_processor = {.max_length = 2};
  for (const TableConfig& table : {plain, lenient, weighted, processed})
    EXPECT_EQ(failure_if(table, table), "");
  EXPECT_THAT(failure_if(plain, lenient), HasSubstr("took a batch with an id outside"));
  EXPECT_THAT(failure_if(weighted, plain), HasSubstr("took a batch with its weights missing"));
  EXPECT_THAT(failure_if(processed, plain), HasSubstr("took a batch with a bag longer"));
  TableConfig small = plain;
  small.num_embeddings = 3;
  EXPECT_THAT(failure_if(weighted, small), HasSubstr("for another cause"));
}

TEST(CollectionParity, a_batch_that_lacks_a_feature_or_an_id_must_be_refused_for_that) {
  using testing::HasSubstr;
  JaggedBatch legal;
  legal.add("item", {{1, 2}, {}, {3}});
  const TableConfig table{.name = "item", .num_embeddings = 9, .embedding_dim = 4};
  const auto failure_if = [&](const std::function<void(JaggedBatch&)>& change) {
    return failure_of([&](RankContext&) {
      EmbeddingCollection tables({.tables = {table}});
      check_bad_batches({table}, legal, Flaws::All, Random(1), [&](JaggedBatch bad) {
        change(bad);
        static_cast<void>(tables.forward(bad));
      });
    });
  };
  EXPECT_THAT(failure_if([&](JaggedBatch& bad) { bad.keys = legal.keys; }),
              HasSubstr("took a batch with a feature missing"));
  EXPECT_THAT(failure_if([&](JaggedBatch& bad) { bad.values = legal.values; }),
              HasSubstr("took a batch with an id missing"));
  const auto spoil_a_length_instead = [&](JaggedBatch& bad) {
    if (bad.values != legal.values) bad.lengths[1] = -1;
  };
  EXPECT_THAT(failure_if(spoil_a_length_instead), HasSubstr("an id missing for another cause"));
}

/// Leaves out every collective of one kind.
class SkippingCommunicator final : public Communicator {
 public:
  SkippingCommunicator(Communicator& inner, CollectiveKind kind) : inner_(&inner), kind_(kind) {}

  Rank rank() const override { return inner_->rank(); }
  std::int32_t size() const override { return inner_->size(); }
  void enqueue(Stream& stream, Collective collective) override {
    if (collective.kind != kind_) inner_->enqueue(stream, std::move(collective));
  }
  std::unique_ptr<Communicator> subgroup(const std::vector<Rank>& members,
                                         const std::string& name) override {
    return inner_->subgroup(members, name);
  }

 private:
  Communicator* inner_;
  CollectiveKind kind_;
};

TEST(CollectionParity, a_users_own_collectives_fail_if_one_moves_nothing) {
  const auto failure_without = [](CollectiveKind kind) {
    return failure_of([kind](RankContext& rank) {
      SkippingCommunicator world(rank.communicator(), kind);
      check_own_collectives(*rank.device().create_stream("test"), world, Random(1));
    });
  };
  EXPECT_EQ(failure_without(CollectiveKind::Barrier), "");
  EXPECT_THAT(failure_without(CollectiveKind::Broadcast), testing::HasSubstr("root's values"));
  EXPECT_THAT(failure_without(CollectiveKind::AllReduce), testing::HasSubstr("wrong sums"));
}

TEST(CollectionParity, is_unchecked_where_the_class_cannot_do_the_same) {
  const RunResult result = run_scenario(with_collection(R"(pipeline = "semi_sync")"), {});
  ASSERT_EQ(result.verdict.unchecked.size(), 1);
  EXPECT_EQ(result.verdict.unchecked[0].kind, "collection");
}

TEST(CollectionParity, refuses_to_freeze_a_table_that_is_not_there) {
  EXPECT_THROW(static_cast<void>(parse_scenario(R"(
    collection = { frozen_tables = ["u"] }
    tables = [{ name = "t", num_embeddings = 9, embedding_dim = 4 }])")),
               InputError);
}

}  // namespace
}  // namespace shardsim::sim
