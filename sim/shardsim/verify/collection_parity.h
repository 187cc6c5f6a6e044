#pragma once

#include <atomic>
#include <functional>
#include <string_view>

#include "shardsim/runtime/simulation.h"
#include "shardsim/verify/run.h"

// Users call EmbeddingCollection, which has no observer. So it is given the batches of a run that
// the oracle has verified, and must give that run's outputs bit for bit.
//
// On the way its rates are set anew at each step, it must refuse bad batches, it may have frozen
// tables, it is saved and loaded, also by one with a user's kernel or from a damaged file, and a
// table gets pretrained weights. The batches also go through a StagedPipeline with a user's stages.
// A fault that the verified run shares is that run's to show.
namespace shardsim::sim {

inline constexpr std::string_view kCollectionParity = "collection-parity";

/// For just after `backward`. Throws InvariantError if an optimizer still runs during `evaluate`.
void check_updates_are_over(const std::atomic<std::int64_t>& update_count,
                            const std::function<std::vector<Vectors>()>& evaluate);

/// Collective. Damages the checkpoint for one `load`, which must refuse it. `evaluate` must then be
/// refused too, or give what it gave before. Throws InvariantError otherwise.
void check_failed_load(RankContext& rank, const std::string& checkpoint,
                       const std::function<void(const std::string&)>& load,
                       const std::function<std::vector<Vectors>()>& evaluate);

/// Adds the check to the verdict of a scenario with `[collection]`, whose run left `record`.
void check_collection_parity(const Scenario& scenario, const RunOptions& options,
                             const Record& record, Verdict& verdict);

}  // namespace shardsim::sim
