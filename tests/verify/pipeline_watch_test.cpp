// A real pipeline is watched as if it were of another type, whose promises it does not keep.
#include "shardsim/verify/pipeline_watch.h"

#include <gmock/gmock.h>

#include "shardsim/device/cpu_device.h"

namespace shardsim::sim {
namespace {

class EchoingModel final : public DenseModel {
 public:
  /// It tells the watch of each forward pass `count` times.
  EchoingModel(PipelineWatch& watch, int count) : watch_(&watch), count_(count) {}

  void forward(Stream& /*stream*/, const DeviceBatch& batch,
               const Embeddings& /*embeddings*/) override {
    for (int i = 0; i < count_; ++i) watch_->note_forward(batch.step.step);
  }
  Tensor<float> backward(Stream& /*stream*/, const DeviceBatch& /*batch*/,
                         const Embeddings& embeddings) override {
    return embeddings.values;
  }

 private:
  PipelineWatch* watch_;
  int count_;
};

std::string broken_promise(PipelineType ran, PipelineType watched, bool shows_caches = true,
                           int forward_count = 1) {
  const auto device = make_cpu_device();
  const auto world = make_single_rank_communicator();
  PipelineWatch watch(*device, {.type = watched});
  const auto main = device->create_stream("main");
  const EmbeddingsConfig config{.tables = {{.name = "t",
                                            .num_embeddings = 8,
                                            .embedding_dim = 2,
                                            .sharding_type = ShardingType::RowWise}}};
  ShardedEmbeddings embeddings(config, *world, *main, {.observer = &watch});
  const ShardedEmbeddings uncached(config, *world, *main);
  EchoingModel model(watch, forward_count);
  BatchIterator batches([&watch, left = 6]() mutable {
    Batch batch;
    batch.features.add("t", {{1, 2}});
    return watch.note_load(left-- > 0 ? std::optional(batch) : std::nullopt);
  });
  const auto pipeline = make_pipeline({.type = ran}, watch, *main, *world, embeddings, model);
  while (const auto step = pipeline->progress(batches)) {
    watch.note_step(step->step, shows_caches ? embeddings : uncached);
  }
  watch.note_end(6);
  try {
    watch.require_promises_kept();
    return "";
  } catch (const InvariantError& error) {
    return error.what();
  }
}

TEST(PipelineWatch, passes_each_pipeline_as_itself) {
  for (int value = 0; value <= static_cast<int>(PipelineType::Eval); ++value) {
    const auto type = static_cast<PipelineType>(value);
    EXPECT_EQ(broken_promise(type, type), "");
  }
}

TEST(PipelineWatch, fails_a_pipeline_that_ends_before_its_loader) {
  const auto device = make_cpu_device();
  for (const int loaded : {0, 1}) {
    PipelineWatch watch(*device, {});
    if (loaded > 0) static_cast<void>(watch.note_load(Batch()));
    watch.note_end(loaded);
    EXPECT_THROW(watch.require_promises_kept(), InvariantError);
  }
}

TEST(PipelineWatch, fails_a_pipeline_that_loads_the_next_batch_only_after_backward) {
  const auto device = make_cpu_device();
  const auto world = make_single_rank_communicator();
  const auto main = device->create_stream("main");
  const ShardedEmbeddings embeddings(
      {.tables = {{.name = "t", .num_embeddings = 8, .embedding_dim = 2}}}, *world, *main);
  PipelineWatch watch(*device, {.type = PipelineType::Base});
  const auto copy = watch.create_stream("copy");
  static_cast<void>(watch.note_load(Batch()));
  watch.note_forward(0);
  watch.expect_overlap(0, embeddings);
  static_cast<void>(watch.note_load(Batch()));
  watch.note_step(0, embeddings);
  EXPECT_THAT([&] { watch.require_promises_kept(); },
              testing::ThrowsMessage<InvariantError>(testing::HasSubstr("loaded 0 batches ahead")));
}

TEST(PipelineWatch, fails_a_host_that_is_three_steps_ahead_of_its_device) {
  const auto device = make_cpu_device();
  PipelineWatch watch(*device, {});
  const auto control = watch.create_stream("control");
  for (const int step : {0, 1, 2}) watch.note_forward(step);
  watch.observe(OutputProduced());
  watch.note_forward(3);
  EXPECT_NO_THROW(watch.require_promises_kept());
  watch.note_forward(4);
  EXPECT_THROW(watch.require_promises_kept(), InvariantError);
}

TEST(PipelineWatch, names_what_a_pipeline_lacks) {
  using enum PipelineType;
  using testing::HasSubstr;
  EXPECT_THAT(broken_promise(None, Base), HasSubstr("no copy stream"));
  EXPECT_THAT(broken_promise(Base, SparseDist), HasSubstr("loaded 1 batches ahead instead of 2"));
  EXPECT_THAT(broken_promise(Base, Staged), HasSubstr("dist stream no work of step 0"));
  EXPECT_THAT(broken_promise(SparseDist, Prefetch), HasSubstr("prefetch stream no work of step 1"));
  EXPECT_THAT(broken_promise(Prefetch, Prefetch, false), HasSubstr("no cache for table \"t\""));
  for (const int forward_count : {0, 2})
    EXPECT_THAT(broken_promise(None, None, true, forward_count), HasSubstr("given the model"));
}

}  // namespace
}  // namespace shardsim::sim
