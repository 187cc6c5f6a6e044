// Each test takes a real run that passes, changes one thing in what was observed, and expects the
// check whose business that is to say what changed.
#include <gmock/gmock.h>

#include <cmath>

#include "shardsim/core/error.h"
#include "tests/checks/tape.h"

namespace shardsim::sim {
namespace {

constexpr const char* kPlainRun = R"(
steps = 3
eval_steps = [1]
batch_size = 6
data = { bag_length = [1, 3] }
tables = [{ name = "t", num_embeddings = 9, embedding_dim = 4, sharding_type = "row_wise" }]
)";

constexpr const char* kDataParallel = "tables.t.sharding_type=data_parallel";
constexpr const char* kPositions = "tables.t.feature_processor={ max_length = 3 }";
constexpr const char* kTwoReplicas = "replication.sharding_group_size=1";

void nudge(float& value) { value = std::nextafter(value, 100.0F); }

/// Judges the tape without its twin, unless the check is about the unfused reference.
void expect_finding(const Tape& tape, const std::string& check, const std::string& pattern) {
  const Verdict verdict = tape.judge({.has_unfused = check == "fused-kernel-parity"});
  EXPECT_EQ(result_in(verdict, check).status, CheckStatus::Fail) << findings_of(verdict);
  EXPECT_THAT(findings_of(verdict), testing::ContainsRegex(check + ": [^\n]*" + pattern));
}

struct Corruption {
  std::string pattern;  ///< Of the finding's message.
  std::function<void(Tape&)> apply;
};

void expect_caught(const std::string& check, const Tape& clean,
                   const std::vector<Corruption>& corruptions) {
  const Verdict verdict = clean.judge();
  ASSERT_EQ(findings_of(verdict), "");
  EXPECT_EQ(result_in(verdict, check).status, CheckStatus::Pass);
  for (const Corruption& corruption : corruptions) {
    Tape tape = clean;
    corruption.apply(tape);
    expect_finding(tape, check, corruption.pattern);
  }
}

TensorLayout& tensor_in(LayoutPublished& layout, std::string_view name) {
  return *std::ranges::find(layout.tensors, name, &TensorLayout::name);
}

TensorLayout& tensor_of(Tape& tape, Rank rank, std::string_view name = "weight") {
  return tensor_in(tape.report<LayoutPublished>(rank), name);
}

/// Changes a tensor's shards alike on every rank.
Corruption recut(std::string pattern, const std::string& name,
                 const std::function<void(std::vector<Tile>&)>& change) {
  return {
      std::move(pattern), [=](Tape& tape) {
        tape.for_each_layout([&](LayoutPublished& own) { change(tensor_in(own, name).shards); });
      }};
}

JaggedBatch& batch_of(Tape& tape) { return tape.report<BatchReceived>(1).batch; }

Arrivals& arrivals_of(Tape& tape, Rank rank = 1) {
  return tape.report<LookupDone>(rank).exchanges.at(0);
}

Vectors& output_of(Tape& tape, bool unfused = false) {
  return tape.report<OutputProduced>(1, 0, unfused).outputs.at(0);
}

ShardState& shard_at(Tape& tape, StateMoment moment, bool unfused = false) {
  return tape.state(1, moment, 0, unfused).shards.at(0);
}

RowValues& updated_rows(Tape& tape) { return shard_at(tape, StateMoment::Updated).values; }

RowValues& reset_rows(Tape& tape) { return tape.report<LookupDone>(1).evictions.at(0).reset; }

TEST(Preflight, an_illegal_batch_must_not_be_looked_up) {
  expect_caught("preflight", Tape(kPlainRun),
                {{"id 9 is outside", [](Tape& t) { t.steps[0].ranks[1].features.values[0] = 9; }}});
}

TEST(GlobalSizeAgreement, shows_both_ranks_counts_of_zch_slots) {
  Tape tape(kCollisionRun, {"tables.t.num_embeddings=4091",
                            "tables.t.managed_collision.mch_size=1021", "steps=3"});
  tensor_of(tape, 1, "zch_slots").global_size[0] = 3068;
  expect_finding(tape, "global-size-agreement",
                 "3070 ZCH slots on rank 0.*3068 ZCH slots on rank 1");
  const Verdict verdict = tape.judge();
  EXPECT_EQ(verdict.findings.at(0).ranks, (std::vector<Rank>{0, 1}));
  EXPECT_EQ(verdict.findings.at(0).table, "t");
  EXPECT_EQ(verdict.tables.at(0).published_zch_sizes, (std::vector<std::int64_t>{3070, 3068}));
  EXPECT_EQ(result_in(verdict, "reference-forward").status, CheckStatus::Skipped);
}

TEST(GlobalSizeAgreement, compares_ranks_storage_and_config) {
  expect_caught(
      "global-size-agreement", Tape(kCollisionRun),
      {{"shard 1 of .weight. is 20 x 4", [](Tape& t) { tensor_of(t, 1).shards[1].sizes[0] = 3; }},
       {"but holds 20 x 8", [](Tape& t) { tensor_of(t, 1).held[0].sizes[1] = 8; }},
       {"but holds none", [](Tape& t) { tensor_of(t, 1).held.clear(); }},
       {"publishes no .momentum1", [](Tape& t) { tensor_of(t, 1, "momentum1").name = "sum"; }},
       {"sharding group", [](Tape& t) { t.report<LayoutPublished>(1).sharding_group = {1}; }},
       {"the config gives 41 x 1", [](Tape& t) {
          for (const Rank rank : {0, 1}) tensor_of(t, rank, "momentum1").global_size[1] = 4;
        }}});
}

TEST(GlobalSizeAgreement, replicas_must_have_one_shape) {
  expect_caught(
      "global-size-agreement", Tape(kPlainRun, {kTwoReplicas}),
      {{"on rank 0, but 8 x 4", [](Tape& t) { tensor_of(t, 1).shards[0].sizes[0] = 8; }}});
}

TEST(ExactCover, finds_gaps_overlaps_and_lost_slots) {
  expect_caught(
      "exact-cover", Tape(kCollisionRun),
      {recut("a gap", "weight", [](auto& tiles) { --tiles[0].sizes[0]; }),
       recut("an overlap", "weight", [](auto& tiles) { ++tiles[0].sizes[0]; }),
       recut("does not fit", "weight", [](auto& tiles) { tiles[1].sizes[0] = INT64_MAX; }),
       recut("loses columns", "weight",
             [](auto& tiles) { tiles[0].sizes[1] = tiles[1].sizes[1] = 2; }),
       recut("outside the sharding group", "weight", [](auto& tiles) { tiles[1].rank = 2; }),
       recut("belongs", "momentum1", [](auto& tiles) { tiles[1].offsets[0] = 0; }),
       recut("loses slots.* 29 of 30", "zch_slots", [](auto& tiles) { --tiles[1].sizes[0]; }),
       recut("needs 22 rows", "zch_slots", [](auto& tiles) { tiles[0].sizes[0] = 22; })});
}

TEST(ExactCover, empty_shards_must_be_listed_in_their_place) {
  expect_caught("exact-cover", Tape(kPlainRun, {"world_size=4"}),
                {recut("an empty shard", "weight", [](auto& tiles) { tiles[3].offsets[0] = 6; }),
                 recut("3 shards for 4 ranks", "weight", [](auto& tiles) { tiles.pop_back(); })});
}

TEST(ShapeInvariants, cover_every_stage) {
  expect_caught(
      "shape-invariants", Tape(kPlainRun),
      {{"has offset", [](Tape& t) { ++t.report<BatchReceived>(1).offsets[2]; }},
       {"their lengths sum to", [](Tape& t) { batch_of(t).values.pop_back(); }},
       {"has 5 samples", [](Tape& t) { batch_of(t).stride = 5; }},
       {"inverse_indices",
        [](Tape& t) {
          batch_of(t).inverse_indices = {{0, 0, 0, 0, 0, 0}};
        }},
       {"arrivals.*has offset", [](Tape& t) { ++arrivals_of(t).lengths[0]; }},
       {"looks in", [](Tape& t) { arrivals_of(t).runs[0].bags.end = 99; }},
       {"does not exist", [](Tape& t) { arrivals_of(t).runs[0].source = -1; }},
       {"outputs.*6 x 4 in 23", [](Tape& t) { output_of(t).values.pop_back(); }},
       {"gradients.*0 lookups", [](Tape& t) { t.report<GradientReceived>(1).gradients.clear(); }},
       {"local row 4 in a shard of 4", [](Tape& t) { updated_rows(t).rows[0] = 4; }},
       {"twice", [](Tape& t) { updated_rows(t).rows[0] = updated_rows(t).rows[1]; }},
       {"only part", [](Tape& t) { shard_at(t, StateMoment::Final).complete = false; }}});
}

/// Moves the last id that rank 1 got to the same bag on rank 0, keeping both well-formed.
void misroute_one_id(Tape& tape) {
  Arrivals& from = arrivals_of(tape, 1);
  Arrivals& to = arrivals_of(tape, 0);
  auto bag = from.lengths.size() - 1;
  while (from.lengths[bag] == 0) --bag;
  to.ids.insert(to.ids.begin() + to.offsets[bag + 1], from.ids.back());
  from.ids.pop_back();
  ++to.lengths[bag];
  --from.lengths[bag];
  for (Arrivals* arrivals : {&from, &to}) {
    arrivals->rows = arrivals->ids;
    for (std::size_t i = 0; i < arrivals->lengths.size(); ++i) {
      arrivals->offsets[i + 1] = arrivals->offsets[i] + arrivals->lengths[i];
    }
    for (ArrivedRun& run : arrivals->runs) {
      run.ids = {arrivals->offsets[run.bags.begin], arrivals->offsets[run.bags.end]};
    }
  }
}

TEST(IdRouting, sees_a_single_id_go_wrong) {
  expect_caught(
      "id-routing", Tape(kPlainRun),
      {{"rank 0 got local row", misroute_one_id},
       {"got 77 for id", [](Tape& t) { arrivals_of(t).ids[0] = 77; }},
       {"at local row -1", [](Tape& t) { arrivals_of(t).rows[0] = kNoRow; }},
       {"twice, or wrongly", [](Tape& t) { arrivals_of(t).runs[0].shard = 0; }},
       {"got no bags", [](Tape& t) { t.report<LookupDone>(1).exchanges.clear(); }},
       {"counts 1 replaced", [](Tape& t) { t.report<BatchReceived>(1).replaced_ids = {1}; }}});
  expect_caught("id-routing", Tape(kCollisionRun),
                {{"looks id .* up at", [](Tape& t) { ++arrivals_of(t).rows[0]; }}});
  expect_caught("id-routing", Tape(kPlainRun, {"tables.t.weighted=true"}),
                {{"got weight", [](Tape& t) { nudge(arrivals_of(t).weights.at(0)); }}});
  expect_caught("id-routing", Tape(kPlainRun, {kPositions}),
                {{"got position", [](Tape& t) { ++arrivals_of(t).weights.at(0); }}});
}

TEST(IdRouting, explains_a_run_that_then_crashed) {
  Tape tape(kPlainRun);
  arrivals_of(tape).ids[0] = 77;
  std::erase_if(tape.entries, [](const Tape::Entry& entry) {
    return entry.unfused || std::holds_alternative<OutputProduced>(entry.observation) ||
           std::holds_alternative<StateReported>(entry.observation);
  });
  tape.runtime.failure = {.message = "bad row"};
  expect_finding(tape, "id-routing", "got 77");
  EXPECT_EQ(result_in(tape.judge(), "id-routing").status, CheckStatus::Fail);
  EXPECT_EQ(result_in(tape.judge(), "exactly-once").status, CheckStatus::Pass);
}

TEST(LosslessIntegers, name_the_type_that_an_id_went_through) {
  const auto cut = [](std::int64_t& id) { id = static_cast<std::int32_t>(id); };
  const auto round = [](std::int64_t& id) {
    id = static_cast<std::int64_t>(static_cast<float>(id));
  };
  expect_caught(
      "lossless-integers", Tape(kCollisionRun),
      {{"32 bits", [&](Tape& t) { cut(batch_of(t).values[0]); }},
       {"32 bits", [&](Tape& t) { cut(arrivals_of(t).ids[0]); }},
       {"a float", [&](Tape& t) { round(shard_at(t, StateMoment::Final).residents.at(0).id); }}});
  expect_caught("lossless-integers", Tape(kPlainRun, {"tables.t.num_embeddings=5000000000"}),
                {{"5000000000 rows", misroute_one_id}});
}

TEST(ReferenceForward, sees_one_ulp_where_sums_are_exact) {
  for (const char* pooling :
       {"tables.t.pooling=sum", "tables.t.pooling=mean", "tables.t.pooling=none"}) {
    expect_caught(
        "reference-forward", Tape(kPlainRun, {pooling}),
        {{"rank 1 .* 1, column 2.*exactly", [](Tape& t) { nudge(output_of(t).values[6]); }},
         {"outputs nan", [](Tape& t) { output_of(t).values[0] = NAN; }}});
  }
}

TEST(ReferenceForward, sees_a_few_ulps_where_they_are_not) {
  expect_caught("reference-forward", Tape(kPlainRun, {"arithmetic=float", "data.bag_length=3"}),
                {{"sample 0", [](Tape& t) { output_of(t).values[0] += 3e-7F; }}});
}

TEST(ReferenceUpdate, sees_one_ulp_and_rows_that_should_rest) {
  expect_caught(
      "reference-update", Tape(kPlainRun),
      {{"step 0.*weight of row ., column 1", [](Tape& t) { nudge(updated_rows(t).weights[1]); }},
       {"inf", [](Tape& t) { updated_rows(t).weights[0] = INFINITY; }},
       {"reports no row", [](Tape& t) { updated_rows(t) = {}; }},
       {"counts 2 optimizer", [](Tape& t) { ++shard_at(t, StateMoment::Updated).optimizer_steps; }},
       {"should still be",
        [](Tape& t) { nudge(shard_at(t, StateMoment::Final).values.weights[0]); }},
       {"should still be", [](Tape& t) { shard_at(t, StateMoment::Final).values = {}; }},
       {"has 9 as the weight of row 5",
        [](Tape& t) {
          shard_at(t, StateMoment::Initial).values = {{0}, {9, 9, 9, 9}};
        }},
       {"gradient.0. = nan",
        [](Tape& t) { t.report<GradientReceived>(1).gradients[0].values[0] = NAN; }}});
}

TEST(ReferenceUpdate, covers_state_fp16_positions_and_averages) {
  expect_caught("reference-update", Tape(kPlainRun, {"optimizer.type=adam", "arithmetic=float"}),
                {{"momentum1 of row", [](Tape& t) { updated_rows(t).momentum1[0] *= 1.0001F; }},
                 {"exp_avg_sq of row", [](Tape& t) { updated_rows(t).exp_avg_sq[0] *= 1.0001F; }}});
  expect_caught("reference-update",
                Tape(kPlainRun, {"tables.t.data_type=fp16", "optimizer.stochastic_rounding=true",
                                 "arithmetic=float"}),
                {{"fp16 cannot hold", [](Tape& t) { nudge(updated_rows(t).weights[0]); }}});
  expect_caught("reference-update", Tape(kPlainRun, {kPositions}),
                {{"position weight 2", [](Tape& t) {
                    nudge(t.state(0, StateMoment::Updated).position_weights[0][2]);
                  }}});
  expect_caught("reference-update", Tape(kPlainRun, {kTwoReplicas}),
                {{"rank 0 takes", [](Tape& t) {
                    nudge(t.state(0, StateMoment::Synced).shards[0].values.weights[0]);
                  }}});
}

TEST(ReferenceForward, semi_sync_must_be_exactly_one_update_stale) {
  const auto claim = [](PipelineType pipeline, std::int64_t start_batch) {
    return Corruption{"outputs", [=](Tape& tape) {
                        tape.scenario.pipeline = pipeline;
                        tape.scenario.start_batch = start_batch;
                      }};
  };
  expect_caught("reference-forward", Tape(kPlainRun, {"pipeline=semi_sync", "eval_steps=[]"}),
                {claim(PipelineType::None, 0), claim(PipelineType::SemiSync, 1)});
  expect_caught("reference-forward", Tape(kPlainRun), {claim(PipelineType::SemiSync, 0)});
}

TEST(FusedKernelParity, sees_one_ulp_in_float_arithmetic) {
  const auto unfused = [](Tape& t) -> ShardState& {
    return shard_at(t, StateMoment::Updated, true);
  };
  expect_caught("fused-kernel-parity",
                Tape(kPlainRun, {"arithmetic=float", "optimizer.type=adagrad", kPositions}),
                {{"vector 1, column 1", [](Tape& t) { nudge(output_of(t, true).values[5]); }},
                 {"0 values", [](Tape& t) { output_of(t, true).values.clear(); }},
                 {"weight of row", [&](Tape& t) { nudge(unfused(t).values.weights[0]); }},
                 {"momentum1 of row", [&](Tape& t) { nudge(unfused(t).values.momentum1[0]); }},
                 {"0 values of momentum1", [&](Tape& t) { unfused(t).values.momentum1.clear(); }},
                 {"row", [&](Tape& t) { unfused(t).values = {}; }},
                 {"optimizer steps", [&](Tape& t) { ++unfused(t).optimizer_steps; }},
                 {"position weight 0", [](Tape& t) {
                    nudge(t.state(1, StateMoment::Updated, 0, true).position_weights[0][0]);
                  }}});
}

TEST(ReplicaAgreement, sees_one_ulp_between_copies) {
  const auto drift = [](StateMoment moment) {
    return Corruption{"rank 1 has .* but rank 0 has",
                      [=](Tape& t) { nudge(shard_at(t, moment).values.weights.at(0)); }};
  };
  expect_caught("replica-agreement", Tape(kPlainRun, {kDataParallel, "arithmetic=float"}),
                {drift(StateMoment::Updated),
                 drift(StateMoment::Final),
                 {"reports no row", [](Tape& t) { updated_rows(t) = {}; }}});
  expect_caught("replica-agreement", Tape(kPlainRun, {kTwoReplicas}), {drift(StateMoment::Synced)});
  expect_caught("replica-agreement", Tape(kPlainRun, {kPositions}),
                {{"position weight 1", [](Tape& t) {
                    nudge(t.state(1, StateMoment::Updated).position_weights[0][1]);
                  }}});
}

TEST(RuntimeChecks, each_failure_is_a_finding_of_its_check) {
  const Tape clean(kPlainRun, {"pipeline=sparse_dist"});
  const auto expect_check = [&](const std::string& check, FailureKind kind,
                                const std::exception_ptr& error = nullptr) {
    expect_caught(check, clean, {{"the story", [&](Tape& t) {
                                    t.runtime.failure = {kind, "the story", {1}, 0, "t", error};
                                  }}});
  };
  expect_check("no-deadlock", FailureKind::Deadlock);
  expect_check("collective-match", FailureKind::CollectiveMismatch);
  expect_check("happens-before", FailureKind::Race);
  expect_check("device-placement", FailureKind::Misplacement);
  expect_check("rank-error", FailureKind::RankError, std::make_exception_ptr(InvariantError("")));
  expect_check("shape-invariants", FailureKind::RankError, std::make_exception_ptr(ShapeError("")));
}

TEST(EvictionReset, follows_rows_state_and_residents) {
  const auto last = [](Tape& t) -> ShardState& { return shard_at(t, StateMoment::Final); };
  expect_caught("eviction-reset", Tape(kCollisionRun, {"data.distribution=uniform"}),
                {{"does not reset row", [](Tape& t) { reset_rows(t) = {}; }},
                 {"resets row 21", [](Tape& t) { reset_rows(t).rows[0] = 0; }},
                 {"1 as the momentum1", [](Tape& t) { reset_rows(t).momentum1[0] = 1; }},
                 {"weight .* just after", [](Tape& t) { nudge(reset_rows(t).weights[0]); }},
                 {"evicts from 2",
                  [](Tape& t) { t.report<LookupDone>(1).evictions.push_back({.table = 1}); }},
                 {"counts .* hits, .* where the oracle has",
                  [](Tape& t) { ++t.report<LookupDone>(1).evictions.at(0).counts.hits; }},
                 {"counts .* empty slots, where the oracle has",
                  [](Tape& t) { ++t.report<LookupDone>(1).evictions.at(0).counts.empty_slots; }},
                 {"the same local row",
                  [&](Tape& t) { last(t).residents[0].row = last(t).residents[1].row; }},
                 {"where the oracle has id", [&](Tape& t) { ++last(t).residents[0].count; }},
                 {"no further resident", [&](Tape& t) { last(t).residents.pop_back(); }},
                 {"clock at 4 after 3", [&](Tape& t) { ++last(t).collision_steps; }},
                 {"the row was reset", [&](Tape& t) { last(t).values = {}; }}});
}

TEST(ReadOnly, evaluation_changes_nothing) {
  const auto seen = [](Tape& t) -> ShardState& { return shard_at(t, StateMoment::Evaluated); };
  expect_caught("read-only", Tape(kCollisionRun),
                {{"weight of row", [&](Tape& t) { nudge(seen(t).values.weights[0]); }},
                 {"momentum1 of row", [&](Tape& t) { nudge(seen(t).values.momentum1[0]); }},
                 {"clock at 3 after 2", [&](Tape& t) { ++seen(t).collision_steps; }},
                 {"optimizer steps", [&](Tape& t) { ++seen(t).optimizer_steps; }},
                 {"with count", [&](Tape& t) { ++seen(t).residents[0].time; }}});
  expect_caught("read-only", Tape(kPlainRun, {kDataParallel, kPositions}),
                {{"rank 1 has", [&](Tape& t) { nudge(seen(t).values.weights[0]); }},
                 {"position weight", [](Tape& t) {
                    nudge(t.state(0, StateMoment::Evaluated).position_weights[0][0]);
                  }}});
}

TEST(ExactlyOnce, every_batch_is_consumed_once_and_in_order) {
  const auto add = [](const Observation& observation, Rank rank = 1) {
    return [=](Tape& t) { t.entries.insert(t.entries.begin(), {rank, false, observation}); };
  };
  expect_caught(
      "exactly-once", Tape(kPlainRun),
      {{"batch of rank 1",
        [](Tape& t) {
          std::swap(t.report<BatchReceived>(1, 0).info, t.report<BatchReceived>(1, 2).info);
        }},
       {"values.0. = ", [](Tape& t) { batch_of(t).values[0] ^= 1; }},
       {"is trained on", [](Tape& t) { t.report<BatchReceived>(1, 1).info.training = true; }},
       {"gradient.3.",
        [](Tape& t) { nudge(t.report<GradientReceived>(1).gradients[0].values[3]); }},
       {"step 0.* a batch twice", add(BatchReceived{})},
       {"step 1.* gradients twice, or where none", add(GradientReceived{.step = 1})},
       {"step 7.* outputs", add(OutputProduced{.step = 7})},
       {"rank 2 reports in a world of 2", add(LookupDone{}, 2)},
       {"step 3.* never reported a batch", [](Tape& t) {
          t.steps.push_back(t.steps[0]);
          t.steps.back().info.step = 3;
        }}});
}

}  // namespace
}  // namespace shardsim::sim
