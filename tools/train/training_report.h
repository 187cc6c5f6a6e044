#pragma once

#include <string>

#include "shardsim/checks/verdict.h"
#include "shardsim/os/json_values.h"
#include "shardsim/report/page.h"
#include "tools/train/training.h"

namespace shardsim::sim {

/// What ran the ranks and the kernels, as a run's report names them.
struct TrainingSite {
  std::string backend;
  std::string device;
};

/// Divergence fails, and a setting that never took effect is unchecked.
[[nodiscard]] Judgement judgement_of(const TrainingJob& job, const TrainingResult& result);

void add_training_report(Page& page, const TrainingJob& job, const TrainingSite& site,
                         const TrainingResult& result);

/// The document of `train --json`.
[[nodiscard]] Json training_json(const TrainingJob& job, const TrainingSite& site,
                                 const TrainingResult& result);

/// Says where training diverged, and what to try.
[[nodiscard]] std::string divergence_message(TrainingPosition position);

/// "epoch 1  [=====---------------]  25%  loss 0.6012".
[[nodiscard]] std::string training_progress_line(const TrainingJob& job,
                                                 const TrainingProgress& progress);

}  // namespace shardsim::sim
