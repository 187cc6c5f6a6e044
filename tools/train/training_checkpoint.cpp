#include "tools/train/training_checkpoint.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "shardsim/checkpoint/checkpoint.h"
#include "shardsim/train/dlrm.h"

namespace shardsim::sim {
namespace {

constexpr const char* kHoldoutKey = "shardsim.holdout";

// The fraction, then the seed in pieces that floats hold exactly.
SavedTensor holdout_of(const TrainingJob& job) {
  std::vector<float> values = {static_cast<float>(job.model.holdout)};
  for (unsigned shift = 0; shift < 64; shift += 16) {
    values.push_back(static_cast<float>((job.scenario.seed >> shift) & 0xFFFFU));
  }
  return {{count_of(values)}, values};
}

std::vector<ModelTensor> dense_tensors_of(const Dlrm& dense) {
  std::vector<ModelTensor> tensors = dense.parameters();
  for (ModelTensor& state : dense.optimizer_state()) tensors.push_back(std::move(state));
  return tensors;
}

void restore_dense(const ModelAtRest& model, std::map<std::string, SavedTensor> saved,
                   const std::string& directory) {
  const auto refuse = [&](const std::string& cause) {
    throw CheckpointError(cause,
                          "Give the scenario the [model], layers and optimizer alike, that the "
                          "checkpoint was trained with.",
                          {directory});
  };
  for (const ModelTensor& tensor : dense_tensors_of(model.dense)) {
    auto entry = saved.extract(tensor.name);
    if (!entry) refuse(fmt::format("the checkpoint has no {:?}", tensor.name));
    if (entry.mapped().shape != tensor.shape) {
      refuse(fmt::format("{:?} is [{}] in the checkpoint, but [{}] in the model", tensor.name,
                         fmt::join(entry.mapped().shape, ", "), fmt::join(tensor.shape, ", ")));
    }
    model.stream.enqueue(
        {.label = "load dense layer",
         .writes = {tensor.values.region()},
         .run = [from = std::move(entry.mapped().values), to = tensor.values.span()] {
           std::ranges::copy(from, to.begin());
         }});
  }
  if (!saved.empty()) refuse(fmt::format("the model has no {:?}", saved.begin()->first));
}

}  // namespace

void save_training(const TrainingJob& job, const ModelAtRest& model, FileSystem& files,
                   const std::string& directory) {
  TrainingState state{.position = {.step = model.next.step, .epoch = model.next.epoch - 1}};
  for (const ModelTensor& tensor : dense_tensors_of(model.dense)) {
    state.tensors[tensor.name] = {tensor.shape, download(model.stream, tensor.values)};
  }
  state.tensors[kHoldoutKey] = holdout_of(job);
  save_checkpoint(model.stream, model.world, files, directory, model.embeddings, state);
}

std::vector<std::string> load_training(const TrainingJob& job, const ModelAtRest& model,
                                       FileSystem& files, const std::string& directory) {
  LoadedCheckpoint loaded =
      load_checkpoint(model.stream, model.world, files, directory, model.embeddings);
  model.next = {.epoch = loaded.state.position.epoch + 1, .step = loaded.state.position.step};

  std::vector<std::string> warnings;
  for (std::size_t table = 0; table < loaded.conversions.size(); ++table) {
    const std::string& name = model.embeddings.config().tables[table].name;
    for (std::string& warning : warnings_of(name, loaded.conversions[table])) {
      warnings.push_back(std::move(warning));
    }
  }
  const auto holdout = loaded.state.tensors.extract(kHoldoutKey);
  if (holdout && holdout.mapped() != holdout_of(job)) {
    warnings.emplace_back(
        "the checkpoint was trained with another seed or model.holdout. If the data is the same, "
        "the samples held out now include some that it was trained on, and the evaluation is too "
        "good");
  }
  if (loaded.state.tensors.empty()) {
    warnings.emplace_back("the checkpoint has only embeddings, so the dense layers start afresh");
  } else {
    restore_dense(model, std::move(loaded.state.tensors), directory);
  }
  return warnings;
}

}  // namespace shardsim::sim
