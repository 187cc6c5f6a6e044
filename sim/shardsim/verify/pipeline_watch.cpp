#include "shardsim/verify/pipeline_watch.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "shardsim/core/names.h"

namespace shardsim::sim {
namespace {

class WatchedStream final : public Stream {
 public:
  WatchedStream(std::unique_ptr<Stream> stream, std::int64_t& latest_step)
      : stream_(std::move(stream)), latest_step_(&latest_step) {}

  DeviceId device() const override { return stream_->device(); }
  std::shared_ptr<Allocation> allocate(std::size_t size_bytes, const char* label) override {
    return stream_->allocate(size_bytes, label);
  }
  void enqueue(Work work) override {
    *latest_step_ = std::max(*latest_step_, work.step);
    stream_->enqueue(std::move(work));
  }
  std::shared_ptr<Event> record() override { return stream_->record(); }
  void wait(const std::shared_ptr<Event>& event, const char* label) override {
    stream_->wait(event, label);
  }
  void synchronize(const std::shared_ptr<Event>& event) override { stream_->synchronize(event); }

 private:
  std::unique_ptr<Stream> stream_;
  std::int64_t* latest_step_;
};

/// How many batches beyond the current one each stage has reached, or -1 if it has no stream.
struct Overlap {
  std::int64_t copy = -1;
  std::int64_t dist = -1;
  std::int64_t prefetch = -1;
};

Overlap promised_overlap(PipelineType type, const ShardingPlan& plan) {
  switch (type) {
    case PipelineType::None:
      return {};
    case PipelineType::Base:
      return {.copy = 1};
    case PipelineType::Staged:
      return {.copy = 1, .dist = 0};
    case PipelineType::Prefetch:
      return {.copy = 2, .dist = 1, .prefetch = plan.group.size == plan.world.size ? 1 : 0};
    case PipelineType::SemiSync:
      return {.copy = 3, .dist = 2};
    default:
      return {.copy = 2, .dist = 1};
  }
}

}  // namespace

std::unique_ptr<Stream> PipelineWatch::create_stream(std::string name) {
  std::int64_t& latest_step = latest_steps_.emplace(name, -1).first->second;
  return std::make_unique<WatchedStream>(device_->create_stream(std::move(name)), latest_step);
}

void PipelineWatch::observe(Observation observation) {
  if (std::holds_alternative<OutputProduced>(observation)) --unfinished_count_;
  if (next_ != nullptr) next_->observe(std::move(observation));
}

void PipelineWatch::note_forward(std::int64_t step) {
  // The one that the device is at, and two ahead of it.
  constexpr std::int64_t kMostUnfinishedSteps = 3;
  forwarded_steps_.push_back(step);
  expect(++unfinished_count_ <= kMostUnfinishedSteps || latest_steps_.empty(), step,
         "is more than two steps ahead of its device");
}

std::optional<Batch> PipelineWatch::note_load(std::optional<Batch> batch) {
  has_ended_ = !batch;
  if (batch) ++waiting_count_;
  return batch;
}

void PipelineWatch::note_step(std::int64_t step, const ShardedEmbeddings& embeddings) {
  expect(std::exchange(forwarded_steps_, {}) == std::vector{step}, step,
         "has not given the model that step, once and alone");
  expect_overlap(step, embeddings);
  waiting_count_ = ahead_count();
}

void PipelineWatch::expect_overlap(std::int64_t step, const ShardedEmbeddings& embeddings) {
  if (latest_steps_.empty() || embeddings.lookups().empty()) return;
  const Overlap overlap = promised_overlap(type_, embeddings.plan());
  if (overlap.copy >= 0) {
    expect(latest_steps_.contains(stream_prefix_ + "copy"), step, "has no copy stream");
    expect(has_ended_ || ahead_count() >= overlap.copy, step,
           fmt::format("has loaded {} batches ahead instead of {}", ahead_count(), overlap.copy));
  }
  expect_ahead("dist", step, overlap.dist);
  expect_ahead("prefetch", step, overlap.prefetch);
  if (type_ == PipelineType::Prefetch) expect_caches(step, embeddings);
}

void PipelineWatch::note_end(std::int64_t step) {
  if (has_ended_ || !broken_promise_.empty()) return;
  broken_promise_ = fmt::format("before step {}, the {} pipeline ends, though its loader has not",
                                step, name_of(type_));
}

void PipelineWatch::require_promises_kept() const {
  if (!broken_promise_.empty()) throw InvariantError(broken_promise_);
}

void PipelineWatch::expect(bool kept, std::int64_t step, const std::string& otherwise) {
  if (kept || !broken_promise_.empty()) return;
  broken_promise_ = fmt::format("in step {}, the {} pipeline {}", step, name_of(type_), otherwise);
}

void PipelineWatch::expect_ahead(const std::string& stream, std::int64_t step,
                                 std::int64_t batch_count) {
  if (batch_count < 0) return;
  const std::int64_t due = step + std::min(batch_count, ahead_count());
  const auto latest = latest_steps_.find(stream_prefix_ + stream);
  expect(latest != latest_steps_.end() && latest->second >= due, step,
         fmt::format("has given a {} stream no work of step {}", stream, due));
}

void PipelineWatch::expect_caches(std::int64_t step, const ShardedEmbeddings& embeddings) {
  const std::vector<TableConfig>& tables = embeddings.config().tables;
  const bool some_ask =
      std::ranges::count(tables, ComputeKernel::FusedUvmCaching, &TableConfig::compute_kernel) > 0;
  for (const auto& shard : embeddings.held_shards()) {
    const TableConfig& table = tables[shard->table()];
    const bool rows_are_known =
        !table.managed_collision &&
        embeddings.plan().tables[shard->table()].sharding_type != ShardingType::DataParallel;
    const bool is_due =
        rows_are_known && (!some_ask || table.compute_kernel == ComputeKernel::FusedUvmCaching);
    expect((shard->cache() != nullptr) == is_due, step,
           fmt::format("has {} cache for table {:?}", is_due ? "no" : "a", table.name));
  }
}

}  // namespace shardsim::sim
