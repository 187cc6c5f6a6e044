
#include <utility>

#include "shardsim/bugs/faults.h"
#include "shardsim/plan/planner.h"

namespace shardsim::sim::faults {
namespace {

struct WrappedRouter final : RouteKernel {
  std::shared_ptr<const RouteKernel> inner;
  std::function<void(RouteCall&)> hook;

  void route(Stream& stream, std::shared_ptr<const RouteTable> table,
             const KeyedJaggedTensor& batch, std::vector<KeyedJaggedTensor::Key> keys,
             const StepInfo& step, const RoutedIds& routed) const override {
    RouteCall call{*inner, stream, std::move(table), batch, std::move(keys), step, routed};
    hook(call);
  }
  Tensor<std::int64_t> offsets_of(Stream& stream,
                                  const Tensor<std::int32_t>& lengths) const override {
    return inner->offsets_of(stream, lengths);
  }
  Tensor<std::int64_t> without_empty_bags(Stream& stream, const Tensor<std::int64_t>& offsets,
                                          std::vector<Range> skipping,
                                          std::int64_t kept_count) const override {
    return inner->without_empty_bags(stream, offsets, std::move(skipping), kept_count);
  }
};

struct WrappedKernel final : LookupKernel {
  std::shared_ptr<const LookupKernel> inner;
  KernelHooks hooks;

  void forward(Stream& stream, const LookupBatch& batch,
               const Tensor<float>& output) const override {
    if (hooks.forward) return hooks.forward(*inner, stream, batch, output);
    inner->forward(stream, batch, output);
  }
  void backward_update(Stream& stream, const LookupBatch& batch, const Tensor<float>& gradients,
                       const std::vector<UpdateStep>& steps) const override {
    const auto& hook = hooks.before_update;
    inner->backward_update(stream, batch, hook ? hook(stream, batch, gradients) : gradients, steps);
  }
  void row_gradients(Stream& stream, const LookupBatch& batch, const Tensor<float>& gradients,
                     const std::vector<RowGradients>& results) const override {
    inner->row_gradients(stream, batch, gradients, results);
  }
  void weight_gradients(Stream& stream, const LookupBatch& batch, const Tensor<float>& gradients,
                        const Tensor<float>& result) const override {
    const auto& hook = hooks.before_weight_gradients;
    inner->weight_gradients(stream, batch, hook ? hook(stream, batch, gradients) : gradients,
                            result);
  }
};

struct WrappedRemapper final : Remapper {
  std::unique_ptr<Remapper> inner;
  TableConfig table;
  std::function<std::vector<std::int64_t>(RemapCall&)> hook;

  std::vector<std::int64_t> remap(const StepInfo& step, std::span<const RemapRun> runs) override {
    RemapCall call{*inner, this, table, step, runs};
    return hook(call);
  }
  ResidentChanges take_changes() override { return inner->take_changes(); }
  RemapCounts last_counts() const override { return inner->last_counts(); }
  std::int64_t slot_count() const override { return inner->slot_count(); }
  std::int64_t step_count() const override { return inner->step_count(); }
  std::vector<Resident> residents() const override { return inner->residents(); }
  RemapperState export_state() const override { return inner->export_state(); }
  void import_state(const RemapperState& state) override { inner->import_state(state); }
};

class WrappedCommunicator final : public Communicator {
 public:
  using Hook = std::function<void(Communicator&, Stream&, Collective)>;

  WrappedCommunicator(std::shared_ptr<Communicator> inner, Hook hook)
      : inner_(std::move(inner)), hook_(std::move(hook)) {}

  Rank rank() const override { return inner_->rank(); }
  std::int32_t size() const override { return inner_->size(); }
  void enqueue(Stream& stream, Collective collective) override {
    hook_(*inner_, stream, std::move(collective));
  }
  std::unique_ptr<Communicator> subgroup(const std::vector<Rank>& members,
                                         const std::string& name) override {
    return std::make_unique<WrappedCommunicator>(inner_->subgroup(members, name), hook_);
  }

 private:
  std::shared_ptr<Communicator> inner_;
  Hook hook_;
};

}  // namespace

void wrap_router(RankParts& parts, std::function<void(RouteCall&)> route) {
  auto wrapper = std::make_shared<WrappedRouter>();
  wrapper->hook = std::move(route);
  wrapper->inner = std::exchange(parts.sharding.parts.route_kernel, wrapper);
}

void wrap_kernels(RankParts& parts, const KernelHooks& hooks) {
  for (auto* kernel : {&parts.sharding.parts.fused_kernel, &parts.sharding.parts.dense_kernel}) {
    auto wrapper = std::make_shared<WrappedKernel>();
    wrapper->hooks = hooks;
    wrapper->inner = std::exchange(*kernel, wrapper);
  }
}

void wrap_remappers(RankParts& parts, std::function<std::vector<std::int64_t>(RemapCall&)> remap) {
  // A GPU's step shows a remapper only the distinct ids of training steps. The CPU's shows it all,
  // and works on any device.
  parts.sharding.parts.make_remap_step = make_cpu_remap_step;
  parts.sharding.parts.make_remapper =
      [remap = std::move(remap), make = parts.sharding.parts.make_remapper](
          std::uint64_t seed, const TableConfig& table, const TablePlan& plan, const Shard& shard) {
        auto wrapper = std::make_unique<WrappedRemapper>();
        wrapper->inner = make(seed, table, plan, shard);
        wrapper->table = table;
        wrapper->hook = remap;
        return wrapper;
      };
}

void wrap_communicators(RankParts& parts,
                        std::function<void(Communicator&, Stream&, Collective)> enqueue) {
  parts.world = std::make_shared<WrappedCommunicator>(parts.world, std::move(enqueue));
}

ShardingPlan plan_of(const RankParts& parts) {
  if (parts.sharding.plan) return *parts.sharding.plan;
  return make_plan(parts.config, {parts.world->size(), parts.sharding.local_world_size},
                   *parts.sharding.parts.split_rule);
}

void after_building(RankParts& parts, std::function<void(Stream&, ShardedEmbeddings&)> hook) {
  parts.make_pipeline = [hook = std::move(hook), make = parts.make_pipeline](
                            const PipelineOptions& options, Device& device, Stream& main,
                            Communicator& world, ShardedEmbeddings& embeddings, DenseModel& model) {
    hook(main, embeddings);
    return make(options, device, main, world, embeddings, model);
  };
}

bool is_variable(const KeyedJaggedTensor& batch) { return !batch.inverse_indices().empty(); }

}  // namespace shardsim::sim::faults
