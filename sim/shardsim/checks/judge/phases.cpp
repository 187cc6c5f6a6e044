#include "shardsim/checks/judge/phases.h"

#include <fmt/core.h>

#include <algorithm>
#include <bit>
#include <functional>
#include <span>

#include "shardsim/checks/checks.h"
#include "shardsim/core/random.h"
#include "shardsim/oracle/table_update.h"

namespace shardsim::sim::checks {
namespace {

void judge_batch(const RankStep& at, const BatchReceived& received, CheckResults& results) {
  if (!check_batch_shape(at, received, results)) return;
  check_batch_identity(at, received, results);
  check_replaced_ids(at, received, results);
}

void judge_lookup(const RankStep& at, const LookupDone& done, CheckResults& results) {
  bool well_formed = true;
  for (const Arrivals& arrivals : done.exchanges) {
    well_formed = check_arrival_shape(at, arrivals, results) && well_formed;
  }
  if (well_formed) check_id_routing(at, done.exchanges, results);
  check_evictions(at, done.evictions, results);
}

void judge_remapped(const RankStep& at, const RemappedIds& remapped, CheckResults& results) {
  for (std::int32_t lookup = 0; lookup < count_of(remapped); ++lookup) {
    if (remapped[lookup]) check_remapped_ids(at, lookup, *remapped[lookup], results);
  }
}

/// Every rank's state at one moment. A shard's first copy is held against the oracle, which then
/// takes its values; any other copy, and the unfused reference, must have the same bits.
class StatePhase {
 public:
  using Predict = std::function<oracle::ShardPrediction(oracle::ShardKey)>;

  StatePhase(ModelUnderTest& tested, std::int64_t step, const StateReports& reports,
             CheckResults& results)
      : tested_(tested),
        step_(step),
        reports_(reports),
        moment_(reports.model.of(0)->moment),
        results_(results) {}

  /// Must pass before anything else is called.
  [[nodiscard]] bool check_shapes() {
    bool well_formed = true;
    held_.resize(tested_.table_count());
    for (Rank rank = 0; rank < tested_.world_size(); ++rank) {
      const StateReported& state = *reports_.model.of(rank);
      results_.count(Check::ShapeInvariants, count_of(state.shards));
      if (const auto wrong = malformed_state(tested_, rank, state)) {
        results_.fail(Check::ShapeInvariants, {step_, rank, -1, wrong->table, wrong->lookup},
                      fmt::format("in its state, rank {} {}", rank, wrong->message));
        well_formed = false;
        continue;
      }
      for (std::size_t place = 0; place < state.shards.size(); ++place) {
        const Holding& holding = tested_.holdings[rank][place];
        held_[holding.table].push_back({&holding, &state.shards[place]});
      }
    }
    return well_formed;
  }

  void judge_resting(std::int32_t table) {
    judge_shards(table, [](oracle::ShardKey) { return oracle::ShardPrediction(); });
    judge_positions(table, nullptr);
  }

  void judge_trained(std::int32_t table, const oracle::TableUpdate& update) {
    judge_shards(table, [&](oracle::ShardKey key) { return update.predict_shard(key); });
    judge_positions(table, &update);
  }

  void judge_averaged(std::int32_t table) {
    oracle::TableModel& model = tested_.models[table];
    if (model.replica_count() == 1) return judge_resting(table);
    std::map<std::int32_t, std::pair<Rank, std::vector<std::int64_t>>> first_copies;
    for (const auto& [holding, state] : held_[table]) {
      if (holding->key.replica > 0) continue;
      auto prediction = model.predict_average(holding->key.block, holding->key.row_shard);
      judge_first_copy(*holding, *state, prediction);
      first_copies[holding->shard] = {holding->rank, std::move(prediction.rows)};
    }
    model.finish_average();
    for (const auto& [holding, state] : held_[table]) {
      if (holding->key.replica == 0) continue;
      const auto& [peer, rows] = first_copies.at(holding->shard);
      judge_other_copy(*holding, *state, peer, rows);
    }
    judge_positions(table, nullptr);
  }

  void run_hooks() {
    for (const CheckInfo& check : kChecks) {
      for (Rank rank = 0; check.on_state && rank < tested_.world_size(); ++rank) {
        check.on_state(tested_, {.step = step_, .rank = rank}, *reports_.model.of(rank),
                       reports_.unfused.of(rank), results_);
      }
    }
  }

 private:
  [[nodiscard]] bool evaluates() const { return moment_ == StateMoment::Evaluated; }

  [[nodiscard]] Site site_of(const Holding& holding, Rank peer = -1) const {
    return {.step = step_, .rank = holding.rank, .peer = peer, .table = holding.table};
  }

  /// Whatever differs after an evaluation step is that step's fault.
  void fail(Check check, const Site& site, const std::string& change) {
    if (evaluates()) return report_evaluation_write(site, change, results_);
    results_.fail(check, site, fmt::format("rank {} {}", site.rank, change));
  }

  void judge_shards(std::int32_t table, const Predict& predict) {
    const bool copies = tested_.models[table].is_data_parallel();
    oracle::ShardPrediction prediction;
    for (const auto& [holding, state] : held_[table]) {
      if (copies && holding->rank > 0) {
        judge_other_copy(*holding, *state, 0, prediction.rows);
      } else {
        prediction = predict(holding->key);
        judge_first_copy(*holding, *state, prediction);
      }
    }
  }

  void judge_first_copy(const Holding& holding, const ShardState& state,
                        const oracle::ShardPrediction& prediction) {
    const Site site = site_of(holding);
    oracle::TableModel& model = tested_.models[holding.table];
    oracle::ShardModel& shard = model.shard(holding.key);
    const auto difference =
        evaluates() ? check_rows_unchanged(site, shard, state, true, results_)
                    : check_updated_rows(site, model, prediction, state, shard, results_);
    if (difference) {
      if (model.config().managed_collision) check_stray_reset(site, *difference, results_);
      adopt_report(state, shard);
    }
    check_counters(holding, state);
  }

  void judge_other_copy(const Holding& holding, const ShardState& state, Rank peer,
                        std::span<const std::int64_t> changed_rows) {
    const oracle::ShardModel& shard = tested_.shard(holding);
    check_replica(site_of(holding, peer), shard, state, changed_rows, results_);
    if (evaluates()) check_rows_unchanged(site_of(holding), shard, state, false, results_);
    check_counters(holding, state);
  }

  void check_counters(const Holding& holding, const ShardState& state) {
    const Site site = site_of(holding);
    const oracle::TableModel& model = tested_.models[holding.table];
    const bool has_counters = !tested_.is_outside;
    if (evaluates()) {
      results_.count_exact(Check::ReadOnly, (has_counters ? 1 : 0) + count_of(state.residents));
    }
    if (has_counters && state.optimizer_steps != model.training_steps()) {
      fail(Check::ReferenceUpdate, site,
           fmt::format("counts {} optimizer steps after {} training steps", state.optimizer_steps,
                       model.training_steps()));
    }
    const oracle::CollisionModel* collision = model.collision(holding.key.row_shard);
    if (collision == nullptr || !tested_.capabilities.residents) return;
    if (has_counters && state.collision_steps != collision->step_count()) {
      return fail(Check::EvictionReset, site,
                  fmt::format("has its eviction clock at {} after {} training steps",
                              state.collision_steps, collision->step_count()));
    }
    if (const auto difference = collision_difference(site, *collision, state, results_)) {
      fail(Check::EvictionReset, site, *difference);
    }
  }

  void judge_positions(std::int32_t table, const oracle::TableUpdate* update) {
    if (!tested_.config.tables[table].feature_processor) return;
    const std::int32_t first_lookup = tested_.first_lookups[table];
    for (std::int32_t lookup = first_lookup; lookup < tested_.first_lookups[table + 1]; ++lookup) {
      std::vector<float>& weights = tested_.models[table].position_weights(lookup - first_lookup);
      const std::vector<float>& first = reports_.model.of(0)->position_weights[lookup];
      const Site site{.step = step_, .rank = 0, .lookup = lookup};
      if (update != nullptr) {
        verify_position_weights(site, update->position_weights(lookup - first_lookup), first,
                                weights, results_);
      } else if (const auto i = first_differing_bits(weights, first)) {
        fail(Check::ReferenceUpdate, site,
             fmt::format("has {} as position weight {} instead of {}", first[*i], *i, weights[*i]));
      }
      for (Rank rank = 1; rank < tested_.world_size(); ++rank) {
        check_replicated_positions({.step = step_, .rank = rank, .peer = 0, .lookup = lookup},
                                   first, reports_.model.of(rank)->position_weights[lookup],
                                   results_);
      }
    }
  }

  ModelUnderTest& tested_;
  std::int64_t step_;
  const StateReports& reports_;
  StateMoment moment_;
  CheckResults& results_;
  /// By table, and then by ascending rank.
  std::vector<std::vector<std::pair<const Holding*, const ShardState*>>> held_;
};

bool judge_gradients(ModelUnderTest& tested, const StepInbox& inbox, CheckResults& results) {
  bool well_formed = true;
  for (Rank rank = 0; rank < tested.world_size(); ++rank) {
    const RankStep at{tested, inbox.modelled, rank};
    const GradientReceived& received = *inbox.gradients.of(rank);
    if (check_vector_shapes(at, received.gradients, "gradients", results)) {
      check_gradient_identity(at, received, results);
    } else {
      well_formed = false;
    }
  }
  return well_formed;
}

oracle::TableUpdate update_of(ModelUnderTest& tested, const StepInbox& inbox, std::int32_t table) {
  const auto gradients = [&](std::int32_t feature, Rank rank) -> const Vectors& {
    return inbox.gradients.of(rank)->gradients[tested.first_lookups[table] + feature];
  };
  return {tested.models[table], inbox.modelled.tables[table], gradients, tested.own_formula};
}

bool take_if_exact(std::span<const oracle::Interval> predicted, std::vector<float>& values) {
  if (!std::ranges::all_of(predicted, &oracle::Interval::is_exact)) return false;
  for (std::size_t i = 0; i < values.size(); ++i) values[i] = static_cast<float>(predicted[i].low);
  return true;
}

bool assume_table_update(oracle::TableModel& model, const oracle::TableUpdate& update) {
  std::vector<oracle::Interval> predicted;
  for (std::int32_t block = 0; block < model.block_count(); ++block) {
    for (std::int32_t row_shard = 0; row_shard < model.row_shard_count(); ++row_shard) {
      const oracle::ShardKey key{0, block, row_shard};
      const oracle::ShardPrediction prediction = update.predict_shard(key);
      for (std::size_t i = 0; i < prediction.rows.size(); ++i) {
        prediction.predict(i, predicted);
        if (!take_if_exact(predicted, model.shard(key).touch(prediction.rows[i]).values)) {
          return false;
        }
      }
    }
  }
  for (std::int32_t feature = 0; feature < count_of(features_of(model.config())); ++feature) {
    if (!take_if_exact(update.position_weights(feature), model.position_weights(feature))) {
      return false;
    }
  }
  return true;
}

enum class DigestPart : std::uint8_t { Outputs, Rows, PositionWeights };

Random digest_root(DigestPart part) { return Random(0).at(part); }

std::uint64_t digest_values(Random place, std::int64_t first_column,
                            std::span<const float> values) {
  std::uint64_t digest = 0;
  auto column = static_cast<std::uint64_t>(first_column);
  for (const float value : values) {
    // Adding zero makes -0 into 0: the sign of a zero sum depends on how it was split.
    digest += place.at(column++ << 32U | std::bit_cast<std::uint32_t>(value + 0.0F)).bits();
  }
  return digest;
}

std::uint64_t digest_shard(Random replica, const oracle::ShardModel& shard) {
  const oracle::RowShape shape = shard.shape();
  const std::int64_t column = shard.columns().begin;
  std::uint64_t digest = 0;
  for (const auto& [row, known] : shard.touched()) {
    const Random place = replica.at(shard.rows().begin + row);
    const std::span values(known.values);
    digest += digest_values(place.at(0), column, values.first(shape.weights));
    digest += digest_values(place.at(1), column, values.subspan(shape.weights, shape.momentum1));
    digest += digest_values(place.at(2), column, values.last(shape.exp_avg_sq));
  }
  return digest;
}

}  // namespace

void model_step(ModelUnderTest& tested, StepInbox& inbox) {
  ModelledStep& step = inbox.modelled;
  step.inputs = inbox.inputs.get();
  for (oracle::TableModel& model : tested.models)
    step.tables.push_back(model.look_up(*step.inputs));
}

void judge_forward(ModelUnderTest& tested, StepInbox& inbox, CheckResults& results) {
  const ModelledStep& step = inbox.modelled;
  if (step.inputs == nullptr) model_step(tested, inbox);
  bool legal = true;
  for (Rank rank = 0; rank < tested.world_size(); ++rank) {
    const bool was_accepted = inbox.lookups.of(rank) != nullptr;
    legal = check_preflight({tested, step, rank}, was_accepted, results) && legal;
  }
  if (!legal) return;
  for (Rank rank = 0; rank < tested.world_size(); ++rank) {
    if (const auto* batch = inbox.batches.of(rank))
      judge_batch({tested, step, rank}, *batch, results);
  }
  for (Rank rank = 0; rank < tested.world_size(); ++rank) {
    if (const auto* done = inbox.lookups.of(rank))
      judge_lookup({tested, step, rank}, *done, results);
    if (const auto* remapped = inbox.remapped.of(rank))
      judge_remapped({tested, step, rank}, *remapped, results);
  }
  for (Rank rank = 0; rank < tested.world_size(); ++rank) {
    const RankStep at{tested, step, rank};
    const OutputProduced* output = inbox.outputs.of(rank);
    if (output == nullptr || !check_vector_shapes(at, output->outputs, "outputs", results))
      continue;
    for (const CheckInfo& check : kChecks) {
      if (check.on_outputs) check.on_outputs(at, *output, inbox.unfused_outputs.of(rank), results);
    }
  }
}

bool assume_update(ModelUnderTest& tested, const StepInbox& inbox) {
  for (std::int32_t table = 0; table < tested.table_count(); ++table) {
    if (!assume_table_update(tested.models[table], update_of(tested, inbox, table))) return false;
  }
  return true;
}

void judge_update(ModelUnderTest& tested, const StepInbox& inbox, CheckResults& results) {
  StatePhase phase(tested, inbox.modelled.number(), inbox.updated, results);
  if (!tested.is_outside && !judge_gradients(tested, inbox, results)) return;
  if (!phase.check_shapes()) return;
  for (std::int32_t table = 0; table < tested.table_count(); ++table) {
    phase.judge_trained(table, update_of(tested, inbox, table));
  }
  phase.run_hooks();
}

void judge_sync(ModelUnderTest& tested, const StepInbox& inbox, CheckResults& results) {
  StatePhase phase(tested, inbox.modelled.number(), inbox.synced, results);
  if (!phase.check_shapes()) return;
  for (std::int32_t table = 0; table < tested.table_count(); ++table) phase.judge_averaged(table);
  phase.run_hooks();
}

void judge_resting_state(ModelUnderTest& tested, std::int64_t step, const StateReports& reports,
                         CheckResults& results) {
  StatePhase phase(tested, step, reports, results);
  if (!phase.check_shapes()) return;
  for (std::int32_t table = 0; table < tested.table_count(); ++table) phase.judge_resting(table);
  phase.run_hooks();
}

std::uint64_t digest_outputs(const ModelUnderTest& tested, const ModelledStep& step, Rank rank,
                             const std::vector<Vectors>& outputs) {
  const std::int64_t first_sample = step.inputs->ranks[rank].first_sample;
  std::uint64_t digest = 0;
  for (std::int32_t lookup = 0; lookup < tested.lookup_count(); ++lookup) {
    const oracle::RoutedFeature& routed = step.feature(tested.lookups[lookup], rank);
    const Vectors& output = outputs[lookup];
    const Random root = digest_root(DigestPart::Outputs).at(lookup);
    for (std::int64_t bag = 0; bag < (routed.pooled ? output.count : routed.bag_count()); ++bag) {
      const Range vectors = routed.pooled ? Range{bag, bag + 1}
                                          : Range{routed.kept_bags[bag], routed.kept_bags[bag + 1]};
      digest +=
          digest_values(root.at(first_sample + bag), 0,
                        std::span(output.values)
                            .subspan(vectors.begin * output.width, vectors.size() * output.width));
    }
  }
  return digest;
}

std::uint64_t digest_state(const ModelUnderTest& tested) {
  std::uint64_t digest = 0;
  for (std::int32_t table = 0; table < count_of(tested.models); ++table) {
    const oracle::TableModel& model = tested.models[table];
    for (std::int32_t replica = 0; replica < model.replica_count(); ++replica) {
      const Random root = digest_root(DigestPart::Rows).at(table).at(replica);
      for (std::int32_t block = 0; block < model.block_count(); ++block) {
        for (std::int32_t row_shard = 0; row_shard < model.row_shard_count(); ++row_shard) {
          digest += digest_shard(root, model.shard({replica, block, row_shard}));
        }
      }
    }
    const std::int32_t first_lookup = tested.first_lookups[table];
    for (std::int32_t lookup = first_lookup; lookup < tested.first_lookups[table + 1]; ++lookup) {
      digest += digest_values(digest_root(DigestPart::PositionWeights).at(lookup), 0,
                              model.position_weights(lookup - first_lookup));
    }
  }
  return digest;
}

}  // namespace shardsim::sim::checks
