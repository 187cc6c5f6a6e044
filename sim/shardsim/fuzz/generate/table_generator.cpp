#include <algorithm>
#include <numeric>

#include "shardsim/core/lookup.h"
#include "shardsim/core/traits.h"
#include "shardsim/fuzz/generate/generator.h"
#include "shardsim/plan/replication.h"

namespace shardsim::sim {
namespace {

void list_grid_ranks(Choices& choices, World group, TableConfig& table) {
  const std::int64_t sized = std::max(count_of(table.row_sizes), count_of(table.row_capacities));
  const std::int64_t height = sized > 0 ? sized : choices.between(1, group.local_size);
  const bool lists_hosts = choices.one_in(2);
  const std::int64_t first_host = choices.between(0, group.host_count() - 1);
  const std::int64_t most_hosts =
      std::min<std::int64_t>(group.host_count(), count_of(table.column_sizes));
  for (std::int64_t left = choices.between(1, most_hosts); left > 0; --left) {
    const std::int64_t first = (first_host + left) % group.host_count() * group.local_size;
    const std::int64_t turn = lists_hosts ? 0 : choices.between(0, group.local_size - 1);
    for (std::int64_t shard = 0; shard < (lists_hosts ? 1 : height); ++shard) {
      table.ranks.push_back(static_cast<Rank>(first + (turn + shard) % group.local_size));
    }
  }
}

/// Often rewrites a table's explicit shards in another of the forms that `ranks` allows: left out
/// beside explicit sizes, a host's first rank for the host, a grid's hosts or each of its shards,
/// or ranks alone for equal column blocks. Requires legal keys.
void vary_rank_list(Choices& choices, World group, TableConfig& table) {
  if (!table.sharding_type) return;
  const ShardingTraits traits = traits_of(*table.sharding_type);
  if (traits.columns == Spread::OverHosts) {
    if (!choices.one_in(4)) list_grid_ranks(choices, group, table);
    return;
  }
  if (table.ranks.empty() || !choices.one_in(2)) return;
  if (traits.rows == Spread::WithinHost && choices.one_in(2)) {
    table.ranks = {table.ranks.front() - table.ranks.front() % group.local_size};
  } else if (!table.column_sizes.empty() && table.embedding_dim % count_of(table.ranks) == 0 &&
             choices.one_in(2)) {
    table.column_sizes.clear();
  } else {
    table.ranks.clear();
  }
}

// Names do not sort in the order of the config, and as with "user" and "user_age", one may start
// with another. The position keeps them distinct.
std::string choose_table_name(Choices& choices, const std::vector<TableConfig>& earlier) {
  const std::string position = std::to_string(earlier.size());
  if (earlier.empty() || !choices.one_in(3)) return choices.one_of({"t", "t", "a", "z"}) + position;
  const std::string& stem = earlier[choices.between(0, count_of(earlier) - 1)].name;
  const std::string joint = choices.one_of({"_", "", ".", "/"});
  // "t4" and "7" would make the name of the table at 47.
  return stem + (joint.empty() ? "x" : joint) + position;
}

class TableGenerator {
 public:
  TableGenerator(Choices& choices, const Features& features, const Scenario& scenario,
                 const Stretch& stretch)
      : choices_(choices),
        features_(features),
        scenario_(scenario),
        stretch_(stretch),
        group_(sharding_group_shape(scenario.embeddings.replication, world_of(scenario))) {
    table_.name = choose_table_name(choices, scenario.embeddings.tables);
    choose_shape();
    choose_feature_names();
    choose_pooling();
    choose_optimizer();
    // Some optimizers multiply a weight at each step, and a long run would overflow.
    for (auto steps = scenario.steps; steps > 20; steps /= 2) table_.optimizer.learning_rate /= 2;
    choose_collision();
    choose_sharding();
    if (has(Feature::ExplicitShards)) vary_rank_list(choices_, group_, table_);
    choose_bags();
  }

  [[nodiscard]] const TableConfig& table() const { return table_; }
  [[nodiscard]] const SyntheticBags& bags() const { return bags_; }

 private:
  [[nodiscard]] bool has(Feature feature) const { return features_.contains(feature); }
  [[nodiscard]] bool has_all_types() const {
    return has(Feature::Hosts) || has(Feature::ExplicitShards);
  }

  std::int64_t choose_row_count() {
    if (has(Feature::HugeTables)) {
      return choices_.one_of<std::int64_t>(
                 {1LL << 24, 1LL << 31, 1LL << 32, 5'000'000'029, 1LL << 40}) +
             choices_.between(-2, 2);
    }
    switch (choices_.between(0, 3)) {
      case 0:
        return choices_.between(1, group_.size + 1);
      case 1:
        return std::max<std::int64_t>(
            1, group_.size * choices_.between(1, 6) + choices_.between(-1, 1));
      case 2:
        return choices_.one_of<std::int64_t>({2, 3, 5, 7, 13, 31, 97, 251, 4091});
      default:
        return choices_.between(1, 100);
    }
  }

  void choose_shape() {
    table_.num_embeddings =
        stretch_.of(Dimension::Rows, stretch_.of(Dimension::Slots, choose_row_count()));
    table_.embedding_dim = choices_.one_of<std::int64_t>({1, 2, 3, 4, 4, 8, 8, 12, 16, 17, 24, 68});
    if (has(Feature::LargeSizes) && choices_.one_in(3)) {
      table_.embedding_dim = choices_.one_of<std::int64_t>({32, 64, 127, 128, 129, 256, 260});
    }
    if (stretch_.is_large()) table_.embedding_dim = 1 + (table_.embedding_dim - 1) % 8;
    table_.embedding_dim = stretch_.of(Dimension::Width, table_.embedding_dim);
    if (choices_.one_in(3)) table_.compute_kernel = ComputeKernel::Dense;
    if (choices_.one_in(10)) table_.compute_kernel = choices_.any<ComputeKernel>();
    if (scenario_.arithmetic == Arithmetic::Float && choices_.one_in(4)) {
      table_.weight_init_min = choices_.one_of({-0.5F, 0.0F, 0.25F});
      table_.weight_init_max = choices_.one_of({0.25F, 1.0F});
    }
    if (choices_.one_in(3)) table_.storage = RowStorage::Sparse;
    if (has(Feature::Fp16Tables)) table_.data_type = Precision::Fp16;
  }

  void choose_feature_names() {
    if (stretch_.is_large() || (!has(Feature::SharedFeatures) && !choices_.one_in(3))) return;
    table_.feature_names = {table_.name + "_a"};
    if (choices_.one_in(2)) {
      table_.feature_names.push_back(table_.name + choices_.one_of({"_b", "_0", "_readonly"}));
    }
    if (choices_.one_in(6)) table_.feature_names.push_back(table_.name + "_c");
    const std::vector<TableConfig>& earlier = scenario_.embeddings.tables;
    if (!has(Feature::SharedFeatures) || earlier.empty() || choices_.one_in(3)) return;
    const TableConfig& other = earlier[choices_.between(0, count_of(earlier) - 1)];
    table_.feature_names.insert(
        table_.feature_names.begin() + choices_.between(0, count_of(table_.feature_names)),
        features_of(other).back());
  }

  void choose_pooling() {
    const bool needs_sums = has(Feature::Weights) || has(Feature::PositionWeights);
    if (has(Feature::Sequences) && (!needs_sums || choices_.one_in(2))) {
      table_.pooling = Pooling::None;
      table_.use_index_dedup = choices_.one_in(2);
      return;
    }
    table_.pooling = choices_.up_to(Pooling::Mean);
    table_.weighted = has(Feature::Weights);
    if (!has(Feature::PositionWeights)) return;
    // Rows and position weights feed each other's gradients, and fp16 has little room for that.
    const bool fp16 = table_.data_type == Precision::Fp16;
    table_.feature_processor = {.max_length = choices_.between(1, 5),
                                .truncate = choices_.one_in(2),
                                .learning_rate = fp16 ? 0x1p-16F : 0x1p-9F};
  }

  void choose_optimizer() {
    OptimizerConfig& optimizer = table_.optimizer;
    if (table_.data_type == Precision::Fp16) optimizer.stochastic_rounding = choices_.one_in(3);
    if (!has(Feature::Optimizers)) return;
    optimizer.type = choices_.any<OptimizerType>();
    optimizer.learning_rate = choices_.one_of({0.5F, 0.125F, 0.05F});
    if (choices_.one_in(5)) optimizer.max_gradient = choices_.one_of({0.5F, 0.3F});
    const OptimizerParameters uses = traits_of(optimizer.type).uses;
    if (uses.eps && choices_.one_in(3)) optimizer.eps = 0.01F;
    if (uses.weight_decay) optimizer.weight_decay = choices_.one_of({0.0F, 0.25F, 0.01F});
    if (uses.weight_decay_mode) optimizer.weight_decay_mode = choices_.any<WeightDecayMode>();
    if (uses.max_norm && choices_.one_in(4)) optimizer.max_norm = choices_.one_of({1.0F, 0.1F});
    if (uses.eta) optimizer.eta = choices_.one_of({0.001F, 0.25F});
    if (uses.momentum) optimizer.momentum = choices_.one_of({0.9F, 0.5F, 0.0F});
    if (uses.betas && choices_.one_in(3)) {
      optimizer.beta1 = choices_.one_of({0.5F, 0.0F});
      optimizer.beta2 = 0.75F;
    }
  }

  ManagedCollisionConfig choose_mch() {
    ManagedCollisionConfig mch;
    mch.eviction_policy = choices_.up_to(EvictionPolicy::DistanceLfu);
    if (choices_.one_in(2)) mch.mch_size = choices_.between(0, table_.num_embeddings - 1);
    mch.eviction_interval = choices_.one_of<std::int64_t>({1, 1, 2, 3});
    if (mch.eviction_policy != EvictionPolicy::Lfu) {
      mch.decay_exponent = choices_.one_of({1.0F, 1.0F, 0.5F, 2.0F, 0.0F});
    }
    if (choices_.one_in(5)) mch.history = CollisionHistory::FirstBatch;
    if (choices_.one_in(4)) mch.filter = choices_.any<AdmissionFilter>();
    if (mch.filter == AdmissionFilter::Dynamic) mch.filter_threshold = 0.75;
    if (mch.filter == AdmissionFilter::Probabilistic) mch.filter_probability = 0.4;
    return mch;
  }

  ManagedCollisionConfig choose_mpzch() {
    ManagedCollisionConfig mpzch{.kind = CollisionKind::Mpzch};
    mpzch.eviction_policy = choices_.one_of({EvictionPolicy::None, EvictionPolicy::SingleTtl,
                                             EvictionPolicy::PerFeatureTtl, EvictionPolicy::Lru});
    if (mpzch.eviction_policy == EvictionPolicy::PerFeatureTtl) {
      mpzch.per_feature_ttl.resize(features_of(table_).size());
      for (std::int64_t& ttl : mpzch.per_feature_ttl) ttl = choices_.between(0, 2);
    } else if (mpzch.eviction_policy != EvictionPolicy::None) {
      mpzch.single_ttl = choices_.between(0, 2);
    }
    mpzch.total_num_buckets =
        choices_.between(0, std::min<std::int64_t>(table_.num_embeddings, 20));
    mpzch.max_probe = choices_.one_of<std::int64_t>({128, 1, 2, 3});
    mpzch.disable_fallback = choices_.one_in(3);
    if (choices_.one_in(4)) {
      mpzch.opt_in_prob = choices_.one_of({50, 0, 100});
      mpzch.percent_reserved_slots = choices_.one_of({0, 25, 50, 100});
    }
    return mpzch;
  }

  void choose_collision() {
    if (group_.size < scenario_.world_size) return;
    const bool has_other_kind = has(Feature::Mch) || has(Feature::Mpzch);
    if (has(Feature::PlainHash) && (!has_other_kind || choices_.one_in(4))) {
      table_.managed_collision = {.kind = CollisionKind::Hash,
                                  .eviction_policy = EvictionPolicy::None};
    } else if (has(Feature::Mpzch) && (!has(Feature::Mch) || choices_.one_in(2))) {
      table_.managed_collision = choose_mpzch();
    } else if (has(Feature::Mch)) {
      table_.managed_collision = choose_mch();
    } else {
      return;
    }
    if (table_.managed_collision->kind != CollisionKind::Hash && choices_.one_in(4)) {
      table_.managed_collision->input_hash_size =
          choices_.one_of<std::int64_t>({1, 7, 7, 1000, 1000, 1LL << 62});
    }
    if (table_.feature_names.size() > 1 && choices_.one_in(2)) {
      table_.managed_collision->read_only_features = {table_.feature_names.back()};
    }
  }

  // `count` sizes of at least `least` that sum to `total`.
  std::vector<std::int64_t> choose_sizes(std::int64_t total, std::int64_t count,
                                         std::int64_t least) {
    std::vector<std::int64_t> ends(count, total - count * least);
    for (std::int64_t i = 0; i + 1 < count; ++i) ends[i] = choices_.between(0, ends.back());
    std::ranges::sort(ends);
    std::adjacent_difference(ends.begin(), ends.end(), ends.begin());
    for (std::int64_t& size : ends) size += least;
    return ends;
  }

  // Some of `count` ranks from `first`, in any order.
  std::vector<Rank> choose_ranks(Rank first, std::int32_t count) {
    std::vector<Rank> ranks(count);
    std::iota(ranks.begin(), ranks.end(), first);
    for (std::int32_t i = 0; i < count; ++i) {
      std::swap(ranks[i], ranks[choices_.between(i, count - 1)]);
    }
    ranks.resize(choices_.between(1, count));
    return ranks;
  }

  void choose_explicit_rows(std::int64_t shard_count) {
    const auto& collision = table_.managed_collision;
    // A shard must end where a bucket does, and buckets of one row end anywhere.
    const bool has_buckets = collision && collision->kind == CollisionKind::Mpzch;
    if (choices_.one_in(2) && (!has_buckets || table_.num_embeddings <= 100)) {
      if (has_buckets) table_.managed_collision->total_num_buckets = table_.num_embeddings;
      table_.row_sizes = choose_sizes(table_.num_embeddings, shard_count, 0);
    } else if (choices_.one_in(2)) {
      table_.row_capacities = choose_sizes(choices_.between(1, 10 * shard_count), shard_count, 0);
    }
  }

  void choose_explicit_columns() {
    const std::int64_t width = table_.embedding_dim;
    table_.min_partition = 0;
    table_.column_sizes =
        choose_sizes(width, choices_.between(1, std::min<std::int64_t>(width, 4)), 1);
  }

  void choose_explicit_shards(ShardingType type) {
    const auto host = static_cast<Rank>(choices_.between(0, group_.host_count() - 1));
    const auto choose_ranks_over = [&](Spread spread) {
      return spread == Spread::OverGroup
                 ? choose_ranks(0, group_.size)
                 : choose_ranks(host * group_.local_size, group_.local_size);
    };
    const ShardingTraits traits = traits_of(type);
    if (splits_rows(type) && splits_columns(type)) {
      choose_explicit_columns();
      choose_explicit_rows(choices_.between(1, group_.local_size));
    } else if (splits_rows(type)) {
      table_.ranks = choose_ranks_over(traits.rows);
      // One rank alone could stand for its host.
      if (traits.rows == Spread::WithinHost && table_.ranks.size() == 1) return;
      choose_explicit_rows(count_of(table_.ranks));
    } else if (splits_columns(type)) {
      choose_explicit_columns();
      table_.ranks = choose_ranks_over(traits.columns);
      table_.ranks.resize(std::min(table_.ranks.size(), table_.column_sizes.size()));
    } else if (type != ShardingType::DataParallel) {
      table_.ranks = {static_cast<Rank>(choices_.between(0, group_.size - 1))};
    }
  }

  void choose_constraints() {
    if (!choices_.one_in(2)) {
      table_.min_partition = choices_.one_of<std::int64_t>({0, 0, 4, 8});
      if (has(Feature::ExplicitShards)) table_.ranks = choose_ranks(0, group_.size);
      return;
    }
    // The planner would seldom cut tables this small unless it had to.
    const auto first = static_cast<int>(table_.managed_collision ? 1 : 0);
    for (auto count = choices_.between(1, 2); count > 0; --count) {
      const auto type = static_cast<ShardingType>(
          choices_.between(first, count_of(names_of<ShardingType>()) - 1));
      if (std::ranges::count(table_.sharding_types, type) == 0)
        table_.sharding_types.push_back(type);
      if (splits_columns(type)) table_.min_partition = choices_.one_of<std::int64_t>({4, 1, 8});
    }
  }

  void choose_sharding() {
    if (has(Feature::Planner)) return choose_constraints();
    ShardingType type =
        has_all_types() ? choices_.any<ShardingType>() : choices_.up_to(ShardingType::ColumnWise);
    if (table_.managed_collision && (type == ShardingType::DataParallel || choices_.one_in(3))) {
      type = ShardingType::RowWise;
    }
    table_.sharding_type = type;
    if (splits_columns(type)) {
      table_.min_partition =
          table_.embedding_dim > 1000  ? choices_.one_of<std::int64_t>({0, 500, 1024})
          : table_.embedding_dim > 100 ? choices_.one_of<std::int64_t>({0, 32, 60})
                                       : choices_.one_of<std::int64_t>({4, 1, 5, 8});
    }
    if (has(Feature::ExplicitShards)) choose_explicit_shards(type);
  }

  void choose_bags() {
    bags_.max_length = choices_.one_of<std::int64_t>({1, 2, 4, 4, 7});
    if (has(Feature::LargeSizes) && scenario_.batch_sizes.front() < 10 && choices_.one_in(2)) {
      bags_.max_length = choices_.one_of<std::int64_t>({20, 40, 70, 300});
    }
    bags_.max_length = stretch_.of(Dimension::Bag, bags_.max_length);
    if (stretch_.dimension == Dimension::Bag) bags_.min_length = bags_.max_length - 1;
    const auto& processor = table_.feature_processor;
    if (processor && !processor->truncate) {
      bags_.max_length = std::min(bags_.max_length, processor->max_length);
    }
    if (choices_.one_in(3)) bags_.min_length = choices_.between(0, bags_.max_length);
    if (choices_.one_in(3)) bags_.distribution = choices_.up_to(IdDistribution::HotSet);
    if (has(Feature::VariableBatch)) bags_.samples_per_bag = choices_.between(2, 4);
    if (has(Feature::BadIds) && !table_.managed_collision) {
      table_.bounds_check = choices_.one_of({BoundsCheck::Replace, BoundsCheck::Modulo});
      bags_.id_range = table_.num_embeddings * choices_.between(1, 3) + choices_.between(1, 3);
    }
  }

  Choices& choices_;
  const Features& features_;
  const Scenario& scenario_;
  Stretch stretch_;
  World group_;
  TableConfig table_;
  SyntheticBags bags_;
};

}  // namespace

void add_generated_table(Choices& choices, const Features& features, Scenario& scenario,
                         const Stretch& stretch) {
  const TableGenerator generator(choices, features, scenario, stretch);
  scenario.embeddings.tables.push_back(generator.table());
  scenario.data.tables.push_back(generator.bags());
}

void add_alike_table(Choices& choices, Scenario& scenario) {
  std::vector<TableConfig>& tables = scenario.embeddings.tables;
  const std::int64_t original = choices.between(0, count_of(tables) - 1);
  TableConfig table = tables[original];
  table.name = choose_table_name(choices, tables);
  const auto rename = [&](std::string& feature) { feature = table.name + "_" + feature; };
  std::ranges::for_each(table.feature_names, rename);
  if (auto& collision = table.managed_collision) {
    std::ranges::for_each(collision->read_only_features, rename);
  }
  if (table.row_sizes.empty()) table.num_embeddings += choices.between(0, 2);
  tables.push_back(table);
  scenario.data.tables.push_back(scenario.data.tables[original]);
}

std::int32_t choose_divisor(Choices& choices, std::int32_t number) {
  std::vector<std::int32_t> divisors;
  for (std::int32_t divisor = number; divisor > 0; --divisor) {
    if (number % divisor == 0) divisors.push_back(divisor);
  }
  return choices.one_of(divisors);
}

}  // namespace shardsim::sim
