// Where TorchRec is known to fail or to answer wrongly. The real library has confirmed every rule
// but the unchecked ones, on the scenario in the folder of fixtures/torchrec/ that has the rule's
// id.
#include <algorithm>
#include <map>

#include "shardsim/core/lookup.h"
#include "shardsim/targets/peer_rules.h"

namespace shardsim::sim::targets {
namespace {

using Ruled = const PlannedTable&;

bool is_sequence(Ruled t) { return t.config.pooling == Pooling::None; }
bool is_mean(Ruled t) { return t.config.pooling == Pooling::Mean; }
bool has_id_weights(Ruled t) { return t.config.weighted || t.config.feature_processor; }
bool is_split_by_rows(Ruled t) {
  return t.is(ShardingType::RowWise) || t.is(ShardingType::TableRowWise);
}
bool uses(Ruled t, OptimizerType type) { return t.config.optimizer.type == type; }

/// Its shards sum, and the sample's own rank divides.
bool is_late_mean(Ruled t) { return is_mean(t) && is_split_by_rows(t); }

bool is_dense(Ruled t) {
  return t.config.compute_kernel == ComputeKernel::Dense || t.is(ShardingType::DataParallel);
}

/// A model has one collection for each kind of table.
bool share_collection(Ruled a, Ruled b) {
  const auto kind_of = [](Ruled t) {
    return std::tuple(is_sequence(t) ? t.config.embedding_dim : 0, has_id_weights(t),
                      t.config.feature_processor.has_value(),
                      t.config.managed_collision.has_value());
  };
  return kind_of(a) == kind_of(b);
}

/// The table itself is among those that are asked.
template <typename Test>
bool collection_has(Ruled t, const Test& test) {
  for (std::size_t index = 0; index < t.all.config.tables.size(); ++index) {
    const PlannedTable other(t.all, index);
    if (share_collection(t, other) && test(other)) return true;
  }
  return false;
}

bool share_feature(Ruled a, Ruled b) {
  const std::vector<std::string> features = features_of(a.config);
  return &a.config != &b.config &&
         std::ranges::find_first_of(features, features_of(b.config)) != features.end();
}

/// TorchRec runs such tables through one kernel, and keeps their order.
bool share_kernel(Ruled a, Ruled b) {
  const auto group_of = [](Ruled t) {
    const OptimizerConfig& o = t.config.optimizer;
    return std::tuple(t.plan.sharding_type, t.config.compute_kernel, t.config.pooling,
                      t.config.data_type, o.type, o.learning_rate, o.eps, o.beta1, o.beta2,
                      o.weight_decay, o.weight_decay_mode, o.max_gradient, o.max_norm,
                      o.stochastic_rounding);
  };
  return group_of(a) == group_of(b);
}

bool follows_empty_shard_of_other_width(Ruled t) {
  return !is_dense(t) && collection_has(t, [&](Ruled other) {
    return &other.config < &t.config && share_kernel(t, other) && other.has_empty_shard() &&
           other.config.embedding_dim != t.config.embedding_dim;
  });
}

bool has_variable_batch(Ruled t) {
  const Scenario& scenario = t.all.scenario;
  for (const LiteralBatch& batch : scenario.batches) {
    for (const auto& entry : batch.features) {
      if (!entry.second.inverse_indices.empty()) return true;
    }
  }
  return scenario.batches.empty() && !reads_file(scenario) &&
         std::ranges::any_of(scenario.data.tables,
                             [](const SyntheticBags& bags) { return bags.samples_per_bag > 1; });
}

bool needs_samples_on_each_rank(Ruled t) {
  const bool has_blocks = t.is(ShardingType::ColumnWise) || t.is(ShardingType::TableColumnWise) ||
                          t.is(ShardingType::GridShard);
  return is_sequence(t) || is_late_mean(t) || has_variable_batch(t) ||
         (t.config.feature_processor && has_blocks);
}

bool lacks_samples(Ruled t, const DealtStep& step) {
  const std::int64_t idle_count = std::ranges::count_if(
      step.ranks, [](const DealtBatch& batch) { return batch.features.stride == 0; });
  return needs_samples_on_each_rank(t) ? idle_count > 0 : idle_count == count_of(step.ranks);
}

bool gets_largest_id(Ruled t, const DealtStep& step) {
  const std::vector<std::string> features = features_of(t.config);
  for (const DealtBatch& dealt : step.ranks) {
    const JaggedBatch& batch = dealt.features;
    auto length = batch.lengths.begin();
    auto first = batch.values.begin();
    for (std::size_t key = 0; key < batch.keys.size(); ++key) {
      auto end = first;
      for (std::int64_t bag = 0; bag < batch.stride_per_key[key]; ++bag) end += *length++;
      const bool is_read = std::ranges::count(features, batch.keys[key]) > 0;
      if (is_read && std::find(first, end, INT64_MAX) != end) return true;
      first = end;
    }
  }
  return false;
}

/// TorchRec sends block p of ceil(rows / ranks) rows to the p-th rank, whatever the plan says.
bool has_other_row_shards(Ruled t) {
  const bool fills_hosts = t.is(ShardingType::TableRowWise) || t.is(ShardingType::GridShard);
  if (!fills_hosts && !t.is(ShardingType::RowWise)) return false;
  const std::int32_t span = fills_hosts ? t.all.plan.group.local_size : t.all.plan.group.size;
  if (t.plan.row_shard_count != span) return true;
  const std::int64_t rows = t.config.num_embeddings;
  const std::int64_t block = (rows - 1) / span + 1;
  std::int64_t begin = 0;
  for (std::int64_t index = 0; index < count_of(t.plan.shards); ++index) {
    const Shard& shard = t.plan.shards[index];
    if (shard.rank % span != index % span) return true;
    begin = index % span == 0 ? 0 : begin + std::min(block, rows - begin);
    // Raw ids are routed by their own ranges, and find rows wherever they arrive.
    if (shard.rows.begin != begin && !t.config.managed_collision) return true;
  }
  return false;
}

bool has_two_widths_on_a_rank(Ruled t) {
  std::map<Rank, std::int64_t> widths;
  return std::ranges::any_of(t.plan.shards, [&](const Shard& shard) {
    return widths.emplace(shard.rank, shard.columns.size()).first->second != shard.columns.size();
  });
}

bool has_another_block_width(Ruled t) {
  const std::int64_t width = t.plan.shards.front().columns.size();
  return collection_has(t, [&](Ruled other) {
    return other.is(ShardingType::ColumnWise) &&
           std::ranges::any_of(other.plan.shards,
                               [&](const Shard& shard) { return shard.columns.size() != width; });
  });
}

bool has_dot(const std::string& name) { return name.find('.') != std::string::npos; }

constexpr std::string_view kSeparateMeans =
    "shard mean tables table_wise or column_wise. An EmbeddingBagCollection of their own also "
    "works, but a scenario cannot say so, and this finding stays.";
constexpr std::string_view kUseFused = "use the fused kernel, and not data_parallel.";

constexpr PeerRule kTorchRecRules[] = {
    {"mean-divisor-hits-other-tables", Effect::AnswersWrongly,
     "a row-wise mean table in the same collection has this table's outputs divided by the bag's "
     "length too.",
     kSeparateMeans,
     [](Ruled t) {
       const bool is_spared = t.is(ShardingType::GridShard) && is_mean(t) && !has_id_weights(t);
       return !is_split_by_rows(t) && !is_spared && collection_has(t, is_late_mean);
     }},
    {"mean-divisor-shared-feature", Effect::AnswersWrongly,
     "in a collection with a row-wise mean, a feature that this sum table shares is divided for "
     "all "
     "of its tables or for none.",
     "give each table its own copy of the feature.",
     [](Ruled t) {
       return is_split_by_rows(t) && !is_mean(t) && collection_has(t, is_late_mean) &&
              collection_has(t, [&](Ruled other) { return share_feature(t, other); });
     }},
    {"grid-mean-returns-sum", Effect::AnswersWrongly, "a grid-sharded mean comes out as the sum.",
     "use table_row_wise or column_wise.",
     [](Ruled t) {
       return t.is(ShardingType::GridShard) && is_mean(t) && !collection_has(t, is_late_mean);
     }},
    {"mean-divisor-variable-batch", Effect::AnswersWrongly,
     "with a variable batch, a row-wise mean can be divided by the lengths of another table's "
     "feature.",
     kSeparateMeans,
     [](Ruled t) {
       return is_late_mean(t) && has_variable_batch(t) && collection_has(t, [&](Ruled other) {
                return &other.config != &t.config &&
                       !(t.is(ShardingType::RowWise) && share_kernel(t, other));
              });
     }},
    {"mean-divided-by-positions", Effect::AnswersWrongly,
     "a row-wise mean with position weights is divided by the sum of the positions, so a bag of "
     "one "
     "id is multiplied by a million.",
     "use sum pooling, or another sharding type.",
     [](Ruled t) { return is_late_mean(t) && t.config.feature_processor; }},
    {"mean-weights-cancel", Effect::AnswersWrongly,
     "a row-wise weighted mean is divided by the sum of the weights, so a bag whose weights cancel "
     "overflows an fp16 table.",
     "use sum pooling, and divide the weights.",
     [](Ruled t) {
       return is_late_mean(t) && has_id_weights(t) && t.config.data_type == Precision::Fp16;
     }},
    {"weighted-mean-gradient-undivided", Effect::AnswersWrongly,
     "on the CPU, a weighted mean divides by the bag's length, but its gradient does not. GPUs are "
     "untested.",
     "use sum pooling, and divide the weights.",
     [](Ruled t) {
       return is_mean(t) && has_id_weights(t) && !is_split_by_rows(t) &&
              !t.is(ShardingType::GridShard);
     }},
    {"rowwise-adagrad-drops-weight-decay", Effect::AnswersWrongly,
     "on the CPU, row-wise Adagrad applies no weight decay to a pooled fp32 table with one "
     "feature. "
     "GPUs are untested.",
     "do without weight decay on the CPU.",
     [](Ruled t) {
       const OptimizerConfig& optimizer = t.config.optimizer;
       return uses(t, OptimizerType::RowwiseAdagrad) && optimizer.weight_decay != 0 &&
              optimizer.weight_decay_mode != WeightDecayMode::None && !is_dense(t) &&
              !is_sequence(t) && t.config.data_type == Precision::Fp32 &&
              t.config.feature_names.size() <= 1;
     }},
    {"managed-collision-drops-weights", Effect::AnswersWrongly,
     "under managed collision, the ids' weights are ignored.",
     "pass need_preprocess=False to ManagedCollisionCollection, or do without weights.",
     [](Ruled t) { return t.config.managed_collision && t.config.weighted; }},
    {"eviction-keeps-optimizer-state", Effect::AnswersWrongly,
     "an id that takes over a row inherits the optimizer state of the id that it evicts.",
     "use sgd or rowwise_adagrad.",
     [](Ruled t) {
       return t.has_collision(CollisionKind::Mch) && !uses(t, OptimizerType::Sgd) &&
              !uses(t, OptimizerType::RowwiseAdagrad);
     }},
    {"managed-collision-largest-id", Effect::AnswersWrongly,
     "the id 2^63 - 1 marks MCH's empty slots, so it reads and trains a row that it does not own.",
     "keep ids below 2^63 - 1.", [](Ruled t) { return t.has_collision(CollisionKind::Mch); },
     gets_largest_id},
    {"empty-shard-misplaces-next-update", Effect::AnswersWrongly,
     "on the CPU, a table that follows an empty shard of another width can be updated in the wrong "
     "places. GPUs are untested.",
     "shard the small table before it table_wise.", follows_empty_shard_of_other_width},
    {"row-shards-routed-evenly", Effect::AnswersWrongly,
     "ids are routed by equal blocks of rows to all ranks in order, whatever the plan's shards.",
     "leave out row_sizes, row_capacities and ranks.", has_other_row_shards},
    {.id = "kjt-pool-update-misplaces-bags",
     .effect = Effect::AnswersWrongly,
     .reason = "a sharded KJT pool's update stores bags under the wrong ids.",
     .way_round = "sort the ids before each update.",
     .holds_for_pool =
         [](const PoolConfig& pool, std::int32_t rank_count) {
           return !pool.feature_max_lengths.empty() && rank_count > 1;
         }},

    {"dense-sequence-on-cpu", Effect::Fails,
     "on the CPU, the dense kernel pools a sequence table's vectors. GPUs are untested.", kUseFused,
     [](Ruled t) { return is_dense(t) && is_sequence(t); }},
    {"dense-variable-batch-on-cpu", Effect::Fails,
     "on the CPU, the dense kernel takes no variable batch. GPUs are untested.", kUseFused,
     [](Ruled t) { return is_dense(t) && !is_sequence(t) && has_variable_batch(t); }},
    {"sequence-sharding-type", Effect::Fails, "a sequence table cannot be sharded by hosts.",
     "use row_wise or column_wise.",
     [](Ruled t) { return is_sequence(t) && t.plan.sharding_type >= ShardingType::TableRowWise; }},
    {"empty-batch", Effect::Fails,
     "a rank needs samples for a sequence, a row-wise mean, a variable batch, or position weights "
     "over column blocks, and a step needs some for managed collision.",
     "pad the batch.",
     [](Ruled t) { return needs_samples_on_each_rank(t) || t.config.managed_collision; },
     lacks_samples},
    {"empty-shard-on-cpu", Effect::Fails,
     "on the CPU, a fused kernel can fail on a shard without rows. GPUs are untested.",
     "shard a table this small table_wise.",
     [](Ruled t) { return !is_dense(t) && t.has_empty_shard(); }},
    {"managed-collision-empty-shard", Effect::Fails, "managed collision needs a row on every rank.",
     "give the table more rows.",
     [](Ruled t) { return t.config.managed_collision && t.has_empty_shard(); }},
    {"managed-collision-dense-kernel", Effect::Fails, "the dense kernel cannot reset evicted rows.",
     "use the fused kernel.", [](Ruled t) { return t.config.managed_collision && is_dense(t); }},
    {"dynamic-filter-without-ids", Effect::Fails,
     "the dynamic filter divides by zero as soon as a rank gets no id in a round.",
     "use the average filter.",
     [](Ruled t) {
       return t.has_collision(CollisionKind::Mch) &&
              t.config.managed_collision->filter == AdmissionFilter::Dynamic;
     }},
    {"grid-rowwise-state-one-shard", Effect::Fails,
     "row-wise optimizer state cannot be laid out over a grid whose rows are all in one shard.",
     "shard a table this small column_wise.",
     [](Ruled t) {
       return t.is(ShardingType::GridShard) && uses(t, OptimizerType::RowwiseAdagrad) &&
              t.config.num_embeddings == 1 && t.plan.column_block_count() > 1 &&
              t.plan.row_shard_count > 1;
     }},
    {"width-not-multiple-of-4", Effect::Fails,
     "the fused kernel needs each shard's width to be a multiple of 4.", "pad embedding_dim.",
     [](Ruled t) {
       return !is_dense(t) && std::ranges::any_of(t.plan.shards, [](const Shard& shard) {
         return shard.columns.size() % 4 != 0;
       });
     }},
    {"managed-collision-not-row-wise", Effect::Fails,
     "managed collision can only be sharded by rows.", "set sharding_type = \"row_wise\".",
     [](Ruled t) {
       return t.config.managed_collision && !t.has_collision(CollisionKind::Hash) &&
              !t.is(ShardingType::RowWise);
     }},
    {"mch-size-removed", Effect::Fails,
     "mch_size is ignored, and zch_size must then equal num_embeddings.", "set mch_size = 0.",
     [](Ruled t) {
       return t.has_collision(CollisionKind::Mch) && t.config.managed_collision->mch_size > 0;
     }},
    {"variable-batch-optimizer", Effect::Fails,
     "a variable batch works only with SGD, row-wise Adagrad and Adam.", "use one of those.",
     [](Ruled t) {
       return !is_sequence(t) && !is_dense(t) && !uses(t, OptimizerType::Sgd) &&
              !uses(t, OptimizerType::RowwiseAdagrad) && !uses(t, OptimizerType::Adam) &&
              has_variable_batch(t);
     }},
    {"two-widths-on-one-rank", Effect::Fails,
     "a rank's column blocks of one table must be equally wide.",
     "give the blocks one width, or a rank each.", has_two_widths_on_a_rank},
    {"sequence-column-widths", Effect::Fails,
     "all column blocks of a collection's sequence tables must be equally wide.",
     "give these tables one min_partition, and no column_sizes.",
     [](Ruled t) {
       return is_sequence(t) && t.is(ShardingType::ColumnWise) && has_another_block_width(t);
     }},
    {"name-with-dot", Effect::Fails,
     "a table, or a feature with position weights, cannot have a dot in its name.", "rename it.",
     [](Ruled t) {
       return has_dot(t.config.name) ||
              (t.config.feature_processor && std::ranges::any_of(t.config.feature_names, has_dot));
     }},
    {.id = "pool-negative-shard",
     .effect = Effect::Fails,
     .reason = "the pool's last shard gets a negative size.",
     .way_round = "choose a pool_size that the ranks divide.",
     .holds_for_pool =
         [](const PoolConfig& pool, std::int32_t rank_count) {
           const std::int64_t block = (pool.pool_size - 1) / rank_count + 1;
           return rank_count - 1 > pool.pool_size / block;
         }},

    {"optimizer-needs-cuda", Effect::Unchecked, "its fused Adam, LAMB and LARS run on CUDA alone.",
     "",
     [](Ruled t) {
       return t.config.optimizer.type > OptimizerType::RowwiseAdagrad && !is_dense(t);
     }},
    {"eviction-reset-needs-cuda", Effect::Unchecked,
     "it resets row-wise Adagrad's state after an eviction on CUDA alone.", "",
     [](Ruled t) {
       return t.has_collision(CollisionKind::Mch) && uses(t, OptimizerType::RowwiseAdagrad);
     }},
    {"mpzch-needs-cuda", Effect::Unchecked, "MPZCH inserts ids on CUDA alone.", "",
     [](Ruled t) { return t.has_collision(CollisionKind::Mpzch); }},
    {"2d-needs-cuda", Effect::Unchecked, "2D parallel runs on CUDA alone.", "",
     [](Ruled t) { return t.all.plan.group.size < t.all.plan.world.size; }},
    {"uvm-needs-cuda", Effect::Unchecked, "the UVM kernels run on CUDA alone.", "",
     [](Ruled t) { return t.config.compute_kernel > ComputeKernel::Dense; }},
    {"index-dedup-needs-cuda", Effect::Unchecked, "use_index_dedup runs on CUDA alone.", "",
     [](Ruled t) { return t.config.use_index_dedup; }},
    {"max-norm-needs-cuda", Effect::Unchecked, "max_norm is applied on CUDA alone.", "",
     [](Ruled t) {
       return uses(t, OptimizerType::RowwiseAdagrad) && t.config.optimizer.max_norm > 0;
     }},
    {"bf16-needs-cuda", Effect::Unchecked, "bf16 collectives run on CUDA alone.", "",
     [](Ruled t) {
       const QuantizedCommsConfig& qcomms = t.all.config.qcomms;
       return !t.is(ShardingType::DataParallel) && (qcomms.forward_precision == Precision::Bf16 ||
                                                    qcomms.backward_precision == Precision::Bf16);
     }},
    {"no-truncation", Effect::Unchecked,
     "its position weights do not cut a long bag short, but raise an error.",
     "truncate the bags before the model gets them.",
     [](Ruled t) { return t.config.feature_processor && t.config.feature_processor->truncate; }},
    {"no-positions-under-collision", Effect::Unchecked,
     "it has no module with both managed collision and a feature processor.", "",
     [](Ruled t) {
       return t.config.feature_processor && t.config.managed_collision &&
              !t.has_collision(CollisionKind::Hash);
     }},
};

}  // namespace

const Peer& torchrec() {
  static constexpr Peer kPeer{"torchrec", "TorchRec 1.9.2", kTorchRecRules};
  return kPeer;
}

}  // namespace shardsim::sim::targets
