#include "shardsim/verify/own_stages.h"

#include <fmt/core.h>

#include <algorithm>

#include "shardsim/core/half.h"
#include "shardsim/device/host_work.h"
#include "shardsim/embedding/sharded/sharded_embeddings.h"
#include "shardsim/spmd.h"

namespace shardsim::sim {
namespace {

/// A user's own work, which races with any stream that still uses what this one has freed.
Tensor<float> make_own_tensor(Stream& stream) {
  return upload(stream, std::vector<float>(1), "user's tensor");
}

std::vector<PipelineStage> own_stages_of(ShardedEmbeddings& embeddings) {
  const auto ids_sent = std::make_shared<std::shared_ptr<Event>>();
  // The features stay on the host until the splits, so the queue never sees their copy.
  const auto copy = [](Stream& stream, InFlightBatch& step) {
    step.batch.dense = step.batch.dense.to(stream);
    step.batch.labels = step.batch.labels.to(stream);
  };
  const auto split = [&embeddings, ids_sent](Stream& stream, InFlightBatch& step) {
    make_own_tensor(stream);
    // The two phases share a communicator.
    if (*ids_sent) stream.wait(*ids_sent, "splits wait for the last ids");
    step.context = embeddings.start_splits(stream, step.batch.features.to(stream), step.batch.step);
  };
  const auto send = [&embeddings, ids_sent](Stream& stream, InFlightBatch& step) {
    embeddings.distribute_ids(stream, *step.context);
    step.embeddings.values = make_own_tensor(stream);
    *ids_sent = stream.record();
  };
  return {{"copy", copy}, {"splits", split}, {"ids", send}};
}

Batch numbered_batch(const Scenario& scenario, const StepInputs& step, Rank rank) {
  // A scenario's clock is mostly its step, which is also what a lost one would default to.
  const bool reads_clock = std::ranges::any_of(
      scenario.embeddings.tables,
      [](const TableConfig& table) { return table.managed_collision.has_value(); });
  return {.features = without_needless_keys(step.ranks[rank].features),
          .dense = {static_cast<float>(step.info.step)},
          .labels = {-1},
          .training = step.info.training,
          .clock = reads_clock ? step.info.clock : step.info.step + 1};
}

std::vector<Vectors> run_own_model(ShardedEmbeddings& embeddings, Stream& main, Stream& side,
                                   const InFlightBatch& step, const RankInputs& inputs) {
  make_own_tensor(side);
  if (step.batch.step.step % 2 == 0) {
    embeddings.lookup(main, *step.context);
  } else {
    side.wait_for(main, "lookup waits for the last step");
    embeddings.lookup(side, *step.context);
    main.wait_for(side, "outputs wait for lookup");
  }
  const Embeddings outputs = embeddings.distribute_output(main, *step.context);
  make_own_tensor(side);
  std::vector<Vectors> vectors = unpack(download(main, outputs.values), outputs.blocks);
  if (step.batch.step.training) {
    const Tensor<float> gradients =
        upload(side, pack(inputs.gradients, outputs.blocks), "output gradients");
    main.wait_for(side, "backward waits for gradients");
    embeddings.backward(main, *step.context, gradients);
  } else {
    embeddings.finish_evaluation(main, *step.context);
  }
  enqueue_on_host(main,
                  {.label = "user's model",
                   .reads = {step.batch.dense.region(), step.batch.labels.region(),
                             step.embeddings.values.region()}},
                  [](HostAccess&) {});
  return vectors;
}

/// `encode` makes an element of a whole number up to 255, which every type holds exactly.
template <typename T, typename Encode>
void check_own_sum(Stream& stream, Communicator& world, Random random, ElementType type,
                   Encode encode) {
  constexpr Rank kMostTerms = 16;
  std::vector<T> terms;
  std::vector<T> sums;
  for (std::int64_t i = 0; i < random.below(40); ++i) {
    const auto term_of = [&](Rank rank) {
      return rank < kMostTerms ? static_cast<float>(random.at(i).at(rank).below(16)) : 0.0F;
    };
    float sum = 0;
    for (Rank rank = 0; rank < world.size(); ++rank) sum += term_of(rank);
    terms.push_back(static_cast<T>(encode(term_of(world.rank()))));
    sums.push_back(static_cast<T>(encode(sum)));
  }
  const Tensor<T> values = upload(stream, terms, "user's terms");
  all_reduce(stream, world, {"user's sum"}, values, type);
  if (download(stream, values) != sums) throw InvariantError("a user's all-reduce has wrong sums");
}

}  // namespace

void check_own_collectives(Stream& stream, Communicator& world, Random random) {
  const auto root = static_cast<Rank>(random.at(0).below(world.size()));
  const auto values_of = [&](Rank rank) {
    return std::vector<float>(1 + random.at(1).below(9), static_cast<float>(rank + 1));
  };
  const Tensor<float> values = upload(stream, values_of(world.rank()), "user's parameters");
  broadcast(stream, world, {"user's parameters"}, values, root);
  if (download(stream, values) != values_of(root))
    throw InvariantError("a user's broadcast does not give the root's values");

  using enum ElementType;
  check_own_sum<std::uint8_t>(stream, world, random.at(2), Byte, std::identity());
  check_own_sum<std::int32_t>(stream, world, random.at(3), Int32, std::identity());
  check_own_sum<std::int64_t>(stream, world, random.at(4), Int64, std::identity());
  check_own_sum<std::uint16_t>(stream, world, random.at(5), Fp16, to_fp16);
  check_own_sum<std::uint16_t>(stream, world, random.at(6), Bf16, to_bf16);
  check_own_sum<float>(stream, world, random.at(7), Fp32, std::identity());
  check_own_sum<double>(stream, world, random.at(8), Fp64, std::identity());
}

JaggedBatch without_needless_keys(const JaggedBatch& batch) {
  return batch.stride == 0 && batch.values.empty() ? JaggedBatch() : batch;
}

std::vector<std::vector<Vectors>> run_own_stages(RankContext& rank, const Scenario& scenario,
                                                 std::span<const StepInputs> steps,
                                                 const ProgressFunction& progress) {
  const Rank own = rank.communicator().rank();
  const std::unique_ptr<Stream> main = rank.device().create_stream("model");
  const std::unique_ptr<Stream> side = rank.device().create_stream("gradients");
  ShardedEmbeddings embeddings(embeddings_of(scenario), rank.communicator(), *main,
                               {.local_world_size = scenario.local_world_size,
                                .parts = parts_for(*main),
                                .gpu_use = {.decides_storage = false}});
  const bool has_caches = scenario.pipeline == PipelineType::Prefetch;
  if (has_caches) embeddings.enable_row_caches(*main);
  const std::vector<PipelineStage> stages = own_stages_of(embeddings);
  StagedPipeline pipeline(rank.device(), *main, rank.communicator(), stages);
  std::size_t loaded = 0;
  BatchIterator batches([&]() -> std::optional<Batch> {
    if (loaded == steps.size()) return std::nullopt;
    return numbered_batch(scenario, steps[loaded++], own);
  });

  std::vector<std::vector<Vectors>> outputs;
  const auto expect = [&](bool holds, const char* otherwise) {
    if (holds) return;
    throw InvariantError(
        fmt::format("after {} steps, StagedPipeline {}", outputs.size(), otherwise));
  };
  std::vector<std::size_t> flushed_after;
  std::shared_ptr<BatchContext> kept;  // A user may hold on to a step that is over.
  while (const std::optional<InFlightBatch> step = progress(pipeline, batches)) {
    const std::size_t done = outputs.size();
    const bool is_draining = done < stages.size();
    expect(loaded == std::min(steps.size(), (is_draining ? 0 : done) + stages.size()),
           "has loaded too few or too many batches");
    expect(done < steps.size(), "gives a batch too many");
    const Batch given = numbered_batch(scenario, steps[done], own);
    expect(download(*main, step->batch.dense) == given.dense &&
               download(*main, step->batch.labels) == given.labels &&
               step->batch.step.clock == given.clock,
           "gives other dense features, labels or clock than it was given");
    // Without this, the lookup fills the caches itself.
    if (has_caches && done % 3 == 1) embeddings.prefetch(*main, *step->context);
    outputs.push_back(run_own_model(embeddings, *main, *side, *step, steps[done].ranks[own]));
    kept = done % 3 == 0 ? step->context : nullptr;
    if (done == 0) pipeline.set_flush([&] { flushed_after.push_back(outputs.size()); });
  }
  main->synchronize();
  expect(outputs.size() == steps.size(), "has ended early");
  expect(flushed_after == std::vector{std::min(steps.size(), stages.size())},
         "has not ended its flush once, as it ran empty");
  return outputs;
}

}  // namespace shardsim::sim
