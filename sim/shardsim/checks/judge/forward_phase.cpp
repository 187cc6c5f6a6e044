#include <fmt/core.h>

#include "shardsim/checks/checks.h"
#include "shardsim/checks/judge/phases.h"

namespace shardsim::sim::checks {
namespace {

/// Says whether the batch is legal. The library must refuse one that is not.
bool check_preflight(const RankStep& at, bool was_accepted, CheckResults& results) {
  results.count(Check::Preflight, 1);
  for (std::int32_t lookup = 0; lookup < at.tested.lookup_count(); ++lookup) {
    const std::string& refusal = at.feature(lookup).refusal;
    if (refusal.empty()) continue;
    if (was_accepted) {
      results.fail(Check::Preflight, at.site(lookup),
                   fmt::format("rank {} looked up a batch in which {}", at.rank, refusal));
    }
    return false;
  }
  return true;
}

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

}  // namespace

void model_step(ModelUnderTest& tested, StepInbox& inbox) {
  ModelledStep& step = inbox.modelled;
  step.inputs = inbox.inputs.get();
  for (oracle::TableModel& model : tested.models)
    step.tables.push_back(model.look_up(*step.inputs));
}

void judge_forward(ModelUnderTest& tested, bool has_unfused, StepInbox& inbox,
                   CheckResults& results) {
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
  }
  for (Rank rank = 0; rank < tested.world_size(); ++rank) {
    const RankStep at{tested, step, rank};
    const OutputProduced* output = inbox.outputs.of(rank);
    if (output == nullptr || !check_vector_shapes(at, output->outputs, "outputs", results))
      continue;
    for (std::int32_t lookup = 0; lookup < tested.lookup_count(); ++lookup) {
      check_reference_forward(at.site(lookup), at.feature(lookup),
                              tested.models[tested.lookups[lookup].table], output->outputs[lookup],
                              results);
    }
    const OutputProduced* unfused = inbox.unfused_outputs.of(rank);
    if (has_unfused && unfused != nullptr) check_output_parity(at, *output, *unfused, results);
  }
}

}  // namespace shardsim::sim::checks
