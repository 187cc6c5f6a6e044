#include "shardsim/embedding/sharded/layout_report.h"

namespace shardsim {
namespace {

// Describes the tensors of one table.
class TableDescription {
 public:
  TableDescription(const RankModel& model, std::int32_t table, const TableShards& held,
                   std::vector<TensorLayout>& tensors)
      : model_(model), table_(table), plan_(model.plan.tables[table]), tensors_(tensors) {
    for (const auto& shard : held) {
      if (shard->table() == table) held_.push_back(shard.get());
    }
  }

  void add_all() {
    const TableConfig& config = model_.config->tables[table_];
    add_per_element("weight", &RowStore::width);
    const OptimizerState state = state_of(config.optimizer.type);
    add_state("momentum1", state.momentum1, &RowStore::momentum1_width);
    add_state("exp_avg_sq", state.exp_avg_sq, &RowStore::exp_avg_sq_width);
    if (!config.managed_collision) return;
    add_stacked("zch_slots", plan_.zch_size, &Shard::zch_slots, [](const TableShard& shard) {
      return Sizes{shard.remapper()->slot_count(), 1};
    });
    if (config.managed_collision->kind != CollisionKind::Mpzch) return;
    add_stacked("buckets", plan_.bucket_count, &Shard::buckets, [&](const TableShard& shard) {
      return Sizes{plan_.shards[shard.shard()].buckets.size(), 1};
    });
  }

 private:
  using Sizes = std::array<std::int64_t, 2>;
  using Width = std::int64_t (RowStore::*)() const;

  template <typename HeldSizes>
  TensorLayout& add(const char* name, Sizes global_size, HeldSizes held_sizes) {
    TensorLayout& tensor =
        tensors_.emplace_back(TensorLayout{table_, name, plan_.sharding_type, global_size});
    tensor.shards.reserve(plan_.shards.size());
    for (const TableShard* shard : held_)
      tensor.held.push_back({shard->shard(), held_sizes(*shard)});
    return tensor;
  }

  [[nodiscard]] Rank world_rank_of(const Shard& shard) const {
    return model_.is_data_parallel(table_) ? shard.rank : model_.sharding_group.at(shard.rank);
  }

  static auto stored_sizes(Width width) {
    return [width](const TableShard& shard) {
      return Sizes{shard.store().row_count(), (shard.store().*width)()};
    };
  }

  void add_per_element(const char* name, Width width) {
    TensorLayout& tensor = add(name, {plan_.row_count, plan_.column_count}, stored_sizes(width));
    for (const Shard& shard : plan_.shards) {
      tensor.shards.push_back({world_rank_of(shard),
                               {shard.rows.begin, shard.columns.begin},
                               {shard.rows.size(), shard.columns.size()}});
    }
  }

  // A column vector in which each column block has its own `block_size` entries.
  template <typename HeldSizes>
  void add_stacked(const char* name, std::int64_t block_size, Range Shard::*part,
                   HeldSizes held_sizes) {
    TensorLayout& tensor = add(name, {plan_.column_block_count() * block_size, 1}, held_sizes);
    for (std::int64_t index = 0; index < count_of(plan_.shards); ++index) {
      const Shard& shard = plan_.shards[index];
      const std::int64_t block =
          model_.is_data_parallel(table_) ? 0 : index / plan_.row_shard_count;
      tensor.shards.push_back({world_rank_of(shard),
                               {block * block_size + (shard.*part).begin, 0},
                               {(shard.*part).size(), 1}});
    }
  }

  void add_state(const char* name, StateShape shape, Width width) {
    if (shape == StateShape::PerElement) add_per_element(name, width);
    if (shape == StateShape::PerRow) {
      add_stacked(name, plan_.row_count, &Shard::rows, stored_sizes(width));
    }
  }

  const RankModel& model_;
  std::int32_t table_;
  const TablePlan& plan_;
  std::vector<TensorLayout>& tensors_;
  std::vector<const TableShard*> held_;
};

}  // namespace

LayoutPublished describe_layout(const RankModel& model, const TableShards& held) {
  LayoutPublished layout{.sharding_group = model.sharding_group};
  for (std::int32_t table = 0; table < count_of(model.plan.tables); ++table) {
    TableDescription(model, table, held, layout.tensors).add_all();
  }
  return layout;
}

}  // namespace shardsim
