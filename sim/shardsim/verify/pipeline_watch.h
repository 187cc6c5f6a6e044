#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "shardsim/core/observer.h"
#include "shardsim/train/pipeline.h"

namespace shardsim::sim {

/// Holds a pipeline to the overlap that its type promises. One that overlaps nothing still gives
/// the right values, and would leave the checks of its streams and caches with nothing to judge.
///
/// It is the device that the pipeline is given, and sees how far ahead each of its streams works.
/// As the embeddings' observer, it sees how far the host is ahead of the device.
/// A plain loop that takes no stream from it promises only to give the model every batch.
class PipelineWatch final : public Device, public Observer {
 public:
  /// Observations go on to `next`, which must want outputs.
  PipelineWatch(Device& device, const PipelineOptions& options, Observer* next = nullptr)
      : device_(&device), next_(next), type_(options.type), stream_prefix_(options.stream_prefix) {}

  [[nodiscard]] DeviceId id() const override { return device_->id(); }
  [[nodiscard]] std::unique_ptr<Stream> create_stream(std::string name) override;

  void observe(Observation observation) override;
  [[nodiscard]] bool wants(ObservationKind kind) const override {
    return next_ == nullptr || next_->wants(kind);
  }

  [[nodiscard]] PipelineType type() const { return type_; }

  /// Passes on what the pipeline's loader has answered.
  [[nodiscard]] std::optional<Batch> note_load(std::optional<Batch> batch);
  /// Called when the model is given `step`.
  void note_forward(std::int64_t step);
  /// Called when the model is asked for the gradients of `step`. Later batches must be on their way
  /// by then, or they have no backward pass to overlap.
  void expect_overlap(std::int64_t step, const ShardedEmbeddings& embeddings);
  /// Called when the pipeline has returned `step`.
  void note_step(std::int64_t step, const ShardedEmbeddings& embeddings);
  /// Called when it has returned nothing in place of `step`. The checks never hear of a batch that
  /// was not loaded, so a run that ends early would otherwise pass.
  void note_end(std::int64_t step);
  /// Throws InvariantError for the first promise that was broken. A wrong value says more, so
  /// this waits for the end of the run.
  void require_promises_kept() const;

 private:
  /// Of the batches that wait behind the current one.
  [[nodiscard]] std::int64_t ahead_count() const {
    return std::max<std::int64_t>(waiting_count_ - 1, 0);
  }
  void expect(bool kept, std::int64_t step, const std::string& otherwise);
  void expect_ahead(const std::string& stream, std::int64_t step, std::int64_t batch_count);
  void expect_caches(std::int64_t step, const ShardedEmbeddings& embeddings);

  Device* device_;
  Observer* next_;
  PipelineType type_;
  std::string stream_prefix_;
  std::map<std::string, std::int64_t> latest_steps_;  ///< Of the work on each stream.
  std::int64_t waiting_count_ = 0;                    ///< Batches loaded and not yet returned.
  std::vector<std::int64_t> forwarded_steps_;         ///< Since the last step was returned.
  std::atomic<std::int64_t> unfinished_count_ = 0;    ///< Steps whose outputs are still to come.
  bool has_ended_ = false;
  std::string broken_promise_;
};

}  // namespace shardsim::sim
