#include <fmt/core.h>

#include "shardsim/checks/checks.h"
#include "shardsim/checks/phases.h"

namespace shardsim::sim::checks {
namespace {

/// Says whether the batch is legal. The library must refuse one that is not.
bool check_preflight(const RankStep& at, bool was_accepted, Ledger& ledger) {
  ledger.count(Check::Preflight, 1);
  for (std::int32_t lookup = 0; lookup < at.subject.lookup_count(); ++lookup) {
    const std::string& refusal = at.feature(lookup).refusal;
    if (refusal.empty()) continue;
    if (was_accepted) {
      ledger.fail(Check::Preflight, at.site(lookup),
                  fmt::format("rank {} looked up a batch in which {}", at.rank, refusal));
    }
    return false;
  }
  return true;
}

void judge_batch(const RankStep& at, const BatchReceived& received, Ledger& ledger) {
  if (!check_batch_shape(at, received, ledger)) return;
  check_batch_identity(at, received, ledger);
  check_replaced_ids(at, received, ledger);
}

void judge_lookup(const RankStep& at, const LookupDone& done, Ledger& ledger) {
  bool well_formed = true;
  for (const Arrivals& arrivals : done.exchanges) {
    well_formed = check_arrival_shape(at, arrivals, ledger) && well_formed;
  }
  if (well_formed) check_id_routing(at, done.exchanges, ledger);
  check_evictions(at, done.evictions, ledger);
}

}  // namespace

void model_step(Subject& subject, StepInbox& inbox) {
  ModelledStep& step = inbox.modelled;
  step.dealt = inbox.dealt.get();
  for (oracle::TableModel& model : subject.models)
    step.tables.push_back(model.look_up(*step.dealt));
}

void judge_forward(Subject& subject, bool has_twin, StepInbox& inbox, Ledger& ledger) {
  const ModelledStep& step = inbox.modelled;
  if (step.dealt == nullptr) model_step(subject, inbox);
  bool legal = true;
  for (Rank rank = 0; rank < subject.world_size(); ++rank) {
    const bool was_accepted = inbox.lookups.of(rank) != nullptr;
    legal = check_preflight({subject, step, rank}, was_accepted, ledger) && legal;
  }
  if (!legal) return;
  for (Rank rank = 0; rank < subject.world_size(); ++rank) {
    if (const auto* batch = inbox.batches.of(rank))
      judge_batch({subject, step, rank}, *batch, ledger);
  }
  for (Rank rank = 0; rank < subject.world_size(); ++rank) {
    if (const auto* done = inbox.lookups.of(rank))
      judge_lookup({subject, step, rank}, *done, ledger);
  }
  for (Rank rank = 0; rank < subject.world_size(); ++rank) {
    const RankStep at{subject, step, rank};
    const OutputProduced* output = inbox.outputs.of(rank);
    if (output == nullptr || !check_vector_shapes(at, output->outputs, "outputs", ledger)) continue;
    for (std::int32_t lookup = 0; lookup < subject.lookup_count(); ++lookup) {
      check_reference_forward(at.site(lookup), at.feature(lookup),
                              subject.models[subject.lookups[lookup].table],
                              output->outputs[lookup], ledger);
    }
    const OutputProduced* twin = inbox.twin_outputs.of(rank);
    if (has_twin && twin != nullptr) check_output_parity(at, *output, *twin, ledger);
  }
}

}  // namespace shardsim::sim::checks
