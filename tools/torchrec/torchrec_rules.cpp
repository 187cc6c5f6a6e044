// Where TorchRec is known to fail or to answer wrongly. The real library has confirmed every rule,
// on the scenario in the folder of fixtures/torchrec/ that has the rule's id.
#include "tools/torchrec/torchrec_rules.h"

#include <algorithm>
#include <map>
#include <set>

#include "shardsim/core/lookup.h"
#include "shardsim/core/traits.h"
#include "shardsim/scenario/batches/batch_source.h"
#include "shardsim/verify/targets/support.h"

namespace shardsim::sim::targets {
namespace {

using Ruled = const JobTable&;
using OtherTables = std::vector<TypedTable>;

OtherTables wrongly_divided_by(Ruled t) {
  OtherTables tables = t.collection().wrongly_divided;
  std::erase_if(tables, [&](const TypedTable& other) { return other.index == t.index; });
  return tables;
}

/// The first table that can make TorchRec put the collection's features in another order.
OtherTables reordering_table(Ruled t) {
  for (TypedTable other : t.collection().tables) {
    if (t.is(ShardingType::RowWise) && t.job.kernels[other.index] == t.job.kernels[t.index]) {
      other.types &= ~type_set(ShardingType::RowWise);
    }
    if (other.index != t.index && other.types.any()) return {other};
  }
  return {};
}

/// The first that comes before this table in its kernel, and has another width.
OtherTables earlier_empty_shard(Ruled t) {
  const TypeSet type = type_set(t.plan.sharding_type);
  for (const TypedTable& other : t.collection().with_empty_shard) {
    if (other.index >= t.index) break;
    if ((other.types & type).any() && t.job.kernels[other.index] == t.job.kernels[t.index] &&
        t.all.config.tables[other.index].embedding_dim != t.config.embedding_dim) {
      return {{other.index, type}};
    }
  }
  return {};
}

/// The last that reads one of this table's features, if its range of ids is another.
OtherTables table_that_routes_its_ids(Ruled t) {
  for (const std::string& feature : features_of(t.config)) {
    const auto reads = [&](const TypedTable& other) {
      return reads_feature(t.all.config.tables[other.index], feature);
    };
    const OtherTables& tables = t.collection().tables;
    const TypedTable& last = *std::find_if(tables.rbegin(), tables.rend(), reads);
    const auto& collision = t.all.config.tables[last.index].managed_collision;
    if (collision && collision->input_hash_size != t.config.managed_collision->input_hash_size)
      return {last};
  }
  return {};
}

/// It may be the table itself.
OtherTables table_with_other_block_width(Ruled t) {
  for (const auto& [width, table] : t.collection().block_widths) {
    if (width == t.plan.shards.front().columns.size()) continue;
    return {{table, type_set(ShardingType::ColumnWise)}};
  }
  return {};
}

bool needs_samples_on_each_rank(Ruled t) {
  return t.is_sequence() || t.is_late_mean() || t.job.batches.is_variable ||
         (t.config.feature_processor && splits_columns(t.plan.sharding_type));
}

/// A shared feature is drawn as another table says.
bool has_bounded_ids(Ruled t) {
  const Scenario& scenario = t.all.scenario;
  const auto is_apart = [&](const TableConfig& other) {
    return &other == &t.config ||
           std::ranges::none_of(features_of(t.config),
                                [&](const auto& name) { return reads_feature(other, name); });
  };
  return !reads_file(scenario) && scenario.batches.empty() &&
         (t.config.managed_collision->input_hash_size > 0 ||
          synthetic_bags_of(scenario, t.index).id_range > 0) &&
         std::ranges::all_of(t.all.config.tables, is_apart);
}

/// A scenario that asks for the modulus says that the job takes it before the model gets the ids.
bool wraps_ids_unasked(Ruled t) {
  return t.config.bounds_check == BoundsCheck::Modulo &&
         t.all.scenario.embeddings.tables[t.index].bounds_check != BoundsCheck::Modulo;
}

/// A shard of MCH can be loaded only from whole saved shards.
bool splits_a_saved_shard(Ruled t) {
  if (t.job.saver == nullptr || !t.has_collision(CollisionKind::Mch)) return false;
  const TablePlan saved = t.job.saver->plans_of(t.index).front();
  if (!t.is(ShardingType::RowWise) || saved.sharding_type != ShardingType::RowWise) return false;
  return std::ranges::any_of(t.plan.shards, [&](const Shard& shard) {
    const auto end_of = [](const Shard& each) { return each.rows.end; };
    return !std::ranges::binary_search(saved.shards, shard.rows.end, {}, end_of);
  });
}

/// TorchRec sends block p of ceil(rows / ranks) rows to the p-th rank, whatever the plan says.
bool has_other_row_shards(Ruled t) {
  if (!splits_rows(t.plan.sharding_type)) return false;
  const bool fills_hosts = splits_rows_within_host(t.plan.sharding_type);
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

/// Whether some rank holds no shard of any table of the collection.
bool leaves_a_rank_idle(Ruled t) {
  std::set<Rank> holders;
  for (const TypedTable& each : t.collection().tables) {
    const TablePlan& plan = each.index == t.index ? t.plan : t.all.plan.tables[each.index];
    for (const Shard& shard : plan.shards) holders.insert(shard.rank);
  }
  return count_of(holders) < t.all.plan.group.size;
}

bool has_dot(const std::string& name) { return name.find('.') != std::string::npos; }

/// The public attributes of torch.nn.ModuleDict, in which a collection keeps its tables.
bool is_module_attribute(const std::string& name) {
  constexpr std::string_view kAttributes =
      " T_destination add_module apply bfloat16 buffers call_super_init children clear compile cpu "
      "cuda double dump_patches eval extra_repr float forward get_buffer get_extra_state "
      "get_parameter get_submodule half ipu items keys load_state_dict modules mtia named_buffers "
      "named_children named_modules named_parameters parameters pop register_backward_hook "
      "register_buffer register_forward_hook register_forward_pre_hook register_full_backward_hook "
      "register_full_backward_pre_hook register_load_state_dict_post_hook "
      "register_load_state_dict_pre_hook register_module register_parameter "
      "register_state_dict_post_hook register_state_dict_pre_hook requires_grad_ set_extra_state "
      "set_submodule share_memory state_dict to to_empty train training type update values xpu "
      "zero_grad ";
  return name.find(' ') == name.npos && kAttributes.find(" " + name + " ") != std::string::npos;
}

constexpr std::string_view kSeparateMeans =
    "shard mean tables table_wise or column_wise, or give each an EmbeddingBagCollection of its "
    "own and name that in its `collection`.";
constexpr std::string_view kUseFused = "use the fused kernel, and not data_parallel.";

constexpr PeerRule kTorchRecRules[] = {
    {.id = "mean-divisor-hits-other-tables",
     .effect = Effect::AnswersWrongly,
     .reason = "because of this row-wise mean, the collection also divides the outputs of {} by "
               "their bags' lengths.",
     .advice = kSeparateMeans,
     .holds = [](Ruled t) { return t.is_late_mean(); },
     .others = wrongly_divided_by},
    {.id = "mean-divisor-shared-feature",
     .effect = Effect::AnswersWrongly,
     .reason = "beside the row-wise mean of {}, a feature that this sum table shares is divided "
               "for all of its tables or for none.",
     .advice = "give each table its own copy of the feature.",
     .holds = [](Ruled t) { return t.is_row_wise() && !t.is_mean() && t.shares_feature(); },
     .others = [](Ruled t) { return t.collection().late_means; }},
    {"grid-mean-returns-sum", Effect::AnswersWrongly, "a grid-sharded mean comes out as the sum.",
     "use table_row_wise or column_wise.",
     [](Ruled t) {
       return t.is(ShardingType::GridShard) && t.is_mean() && !t.collection().always_has_late_mean;
     }},
    {.id = "mean-divisor-variable-batch",
     .effect = Effect::AnswersWrongly,
     .reason = "with a variable batch, this row-wise mean can be divided by the lengths of another "
               "feature, such as that of {}.",
     .advice = kSeparateMeans,
     .holds = [](Ruled t) { return t.is_late_mean() && t.job.batches.is_variable; },
     .others = reordering_table},
    {"mean-divided-by-positions", Effect::AnswersWrongly,
     "a row-wise mean with position weights is divided by the sum of the positions, so a bag of "
     "one "
     "id is multiplied by a million.",
     "use sum pooling, or another sharding type.",
     [](Ruled t) { return t.is_late_mean() && t.config.feature_processor; }},
    {"mean-weights-cancel", Effect::AnswersWrongly,
     "a row-wise weighted mean is divided by the sum of the weights, so a bag whose weights cancel "
     "overflows an fp16 table.",
     "use sum pooling, and divide the weights.",
     [](Ruled t) {
       return t.is_late_mean() && t.has_id_weights() && t.config.data_type == Precision::Fp16;
     }},
    {.id = "weighted-mean-gradient-undivided",
     .effect = Effect::AnswersWrongly,
     .reason =
         "on the CPU, a weighted mean divides by the bag's length, but its gradient does not.",
     .advice = "use sum pooling, and divide the weights.",
     .holds =
         [](Ruled t) {
           return t.is_mean() && t.has_id_weights() && !t.is_row_wise() &&
                  !t.is(ShardingType::GridShard);
         },
     .is_cpu_only = true},
    {.id = "rowwise-adagrad-drops-weight-decay",
     .effect = Effect::AnswersWrongly,
     .reason = "on the CPU, row-wise Adagrad applies no weight decay to a pooled fp32 table with "
               "one feature.",
     .advice = "do without weight decay on the CPU.",
     .holds =
         [](Ruled t) {
           const OptimizerConfig& optimizer = t.config.optimizer;
           return t.uses(OptimizerType::RowwiseAdagrad) && optimizer.weight_decay != 0 &&
                  optimizer.weight_decay_mode != WeightDecayMode::None && !t.is_dense() &&
                  !t.is_sequence() && t.config.data_type == Precision::Fp32 &&
                  t.config.feature_names.size() <= 1;
         },
     .is_cpu_only = true},
    {"managed-collision-drops-weights", Effect::AnswersWrongly,
     "under managed collision, the ids' weights are ignored.",
     "pass need_preprocess=False to ManagedCollisionCollection, or do without weights.",
     [](Ruled t) { return t.is_managed() && t.config.weighted; }},
    {"eviction-keeps-optimizer-state", Effect::AnswersWrongly,
     "an id that takes over a row inherits the optimizer state of the id that it evicts.",
     "use sgd or rowwise_adagrad.",
     [](Ruled t) {
       return t.has_collision(CollisionKind::Mch) && !t.uses(OptimizerType::Sgd) &&
              !t.uses(OptimizerType::RowwiseAdagrad);
     }},
    {.id = "managed-collision-shared-range",
     .effect = Effect::AnswersWrongly,
     .reason = "this table's ids are routed by the input_hash_size of {}, which shares a feature.",
     .advice = "give both one input_hash_size, or each its own copy of the feature.",
     .holds =
         [](Ruled t) {
           return t.has_collision(CollisionKind::Mch) && t.shares_feature() &&
                  t.all.plan.group.size > 1;
         },
     .others = table_that_routes_its_ids},
    {.id = "managed-collision-largest-id",
     .effect = Effect::AnswersWrongly,
     .reason = "the id 2^63 - 1 marks MCH's empty slots, so it reads and trains a row that it does "
               "not own.",
     .advice = "keep ids below 2^63 - 1.",
     .holds =
         [](Ruled t) {
           return t.has_collision(CollisionKind::Mch) &&
                  (t.job.batches.knows_ids || !has_bounded_ids(t));
         },
     .step_by_ids = [](Ruled t) { return t.job.batches.largest_id[t.index]; }},
    {.id = "ids-beyond-table",
     .effect = Effect::AnswersWrongly,
     .reason = "the file has ids outside the table's rows. shardsim takes them modulo "
               "num_embeddings; TorchRec reads and trains other rows, mostly a shard's first.",
     .advice = "raise num_embeddings, or take the modulus before the model gets the ids and say so "
               "with bounds_check = \"modulo\".",
     .holds = wraps_ids_unasked,
     .step_by_ids = [](Ruled t) { return t.job.batches.id_beyond[t.index]; },
     .spares_target = true},
    {.id = "empty-shard-misplaces-next-update",
     .effect = Effect::AnswersWrongly,
     .reason = "on the CPU, this table can be updated in the wrong places, as it follows an empty "
               "shard of {}, which has another width.",
     .advice = "shard the small table table_wise.",
     .holds = [](Ruled t) { return !t.is_dense(); },
     .others = earlier_empty_shard,
     .is_cpu_only = true},
    {"row-shards-routed-evenly", Effect::AnswersWrongly,
     "ids are routed by equal blocks of rows to all ranks in order, whatever the plan's shards.",
     "leave out row_sizes, row_capacities and ranks.", has_other_row_shards},
    {.id = "kjt-pool-update-misplaces-bags",
     .effect = Effect::AnswersWrongly,
     .reason = "a sharded KJT pool's update stores bags under the wrong ids.",
     .advice = "sort the ids before each update.",
     .holds_for_pool =
         [](const PoolConfig& pool, std::int32_t rank_count) {
           return !pool.feature_max_lengths.empty() && rank_count > 1;
         }},

    {.id = "dense-sequence-on-cpu",
     .effect = Effect::Fails,
     .reason = "on the CPU, the dense kernel pools a sequence table's vectors.",
     .advice = kUseFused,
     .holds = [](Ruled t) { return t.is_dense() && t.is_sequence(); },
     .is_cpu_only = true},
    {.id = "dense-variable-batch-on-cpu",
     .effect = Effect::Fails,
     .reason = "on the CPU, the dense kernel takes no variable batch.",
     .advice = kUseFused,
     .holds = [](Ruled t) { return t.is_dense() && !t.is_sequence() && t.job.batches.is_variable; },
     .is_cpu_only = true},
    {"sequence-sharding-type", Effect::Fails, "a sequence table cannot be sharded by hosts.",
     "use row_wise or column_wise.",
     [](Ruled t) { return t.is_sequence() && shards_by_hosts(t.plan.sharding_type); }},
    {.id = "empty-batch",
     .effect = Effect::Fails,
     .reason = "a rank needs samples for a sequence, a row-wise mean, a variable batch, or "
               "position weights over column blocks, and a step needs some for managed collision.",
     .advice = "pad the batch.",
     .holds = [](Ruled t) { return needs_samples_on_each_rank(t) || t.is_managed(); },
     .step_by_sizes =
         [](Ruled t) {
           const BatchFacts& batches = t.job.batches;
           return needs_samples_on_each_rank(t) ? batches.empty_rank : batches.empty_world;
         }},
    {.id = "data-ends-unevenly",
     .effect = Effect::Fails,
     .reason =
         "the file ends with a batch for some ranks and none for others. shardsim gives those an "
         "empty one; in a TorchRec job they leave the loop, and the rest hang in a collective.",
     .advice =
         "drop the last, partial step, or have the ranks agree on the number of steps and pad.",
     .holds = [](Ruled t) { return reads_file(t.all.scenario) && t.all.plan.world.size > 1; },
     .step_by_sizes =
         [](Ruled t) {
           const BatchFacts& batches = t.job.batches;
           const bool communicates =
               batches.trains_at_uneven_end || !t.is(ShardingType::DataParallel);
           return communicates ? batches.uneven_end : std::nullopt;
         },
     .spares_target = true,
     .is_about_job = true},
    {.id = "empty-shard-on-cpu",
     .effect = Effect::Fails,
     .reason = "on the CPU, a fused kernel can fail on a shard without rows.",
     .advice = "shard a table this small table_wise.",
     .holds = [](Ruled t) { return !t.is_dense() && t.lacks_rows(); },
     .is_cpu_only = true},
    {.id = "position-weights-idle-rank",
     .effect = Effect::Fails,
     .reason = "on the CPU, uneven or variable batches over row shards need the synchronous "
               "collectives, under which position weights can hang a rank that holds no table.",
     .advice = "pad the batches, or give every rank a shard of the collection.",
     .holds =
         [](Ruled t) {
           return t.config.feature_processor && splits_rows(t.plan.sharding_type) &&
                  leaves_a_rank_idle(t);
         },
     .step_by_sizes =
         [](Ruled t) { return t.job.batches.is_variable ? FirstStep(0) : t.job.batches.uneven; },
     .is_cpu_only = true},
    {"mpzch-uneven-buckets", Effect::Fails, "the ranks cannot share MPZCH's buckets equally.",
     "make total_num_buckets a multiple of the number of ranks.",
     [](Ruled t) { return t.has_uneven_buckets(); }},
    {"managed-collision-resharded", Effect::Fails,
     "it loads a shard of an MCH table only from whole saved shards.",
     "convert the checkpoint with `shardsim reshard`.", splits_a_saved_shard},
    {"managed-collision-empty-shard", Effect::Fails, "managed collision needs a row on every rank.",
     "give the table more rows.", [](Ruled t) { return t.is_managed() && t.lacks_rows(); }},
    {"managed-collision-dense-kernel", Effect::Fails, "the dense kernel cannot reset evicted rows.",
     "use the fused kernel.", [](Ruled t) { return t.is_managed() && t.is_dense(); }},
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
       return t.is(ShardingType::GridShard) && t.uses(OptimizerType::RowwiseAdagrad) &&
              t.config.num_embeddings == 1 && t.plan.column_block_count() > 1 &&
              t.plan.row_shard_count > 1;
     }},
    {"width-not-multiple-of-4", Effect::Fails,
     "the fused kernel needs each shard's width to be a multiple of 4.", "pad embedding_dim.",
     [](Ruled t) {
       return !t.is_dense() && std::ranges::any_of(t.plan.shards, [](const Shard& shard) {
         return shard.columns.size() % 4 != 0;
       });
     }},
    {"managed-collision-not-row-wise", Effect::Fails,
     "managed collision can only be sharded by rows.", "set sharding_type = \"row_wise\".",
     [](Ruled t) { return t.is_managed() && !t.is(ShardingType::RowWise); }},
    {"mch-size-removed", Effect::Fails,
     "mch_size is ignored, and zch_size must then equal num_embeddings.", "set mch_size = 0.",
     [](Ruled t) {
       return t.has_collision(CollisionKind::Mch) && t.config.managed_collision->mch_size > 0;
     }},
    {"variable-batch-optimizer", Effect::Fails,
     "a variable batch works only with SGD, row-wise Adagrad and Adam.", "use one of those.",
     [](Ruled t) {
       return !t.is_sequence() && !t.is_dense() && !t.uses(OptimizerType::Sgd) &&
              !t.uses(OptimizerType::RowwiseAdagrad) && !t.uses(OptimizerType::Adam) &&
              t.job.batches.is_variable;
     }},
    {"two-widths-on-one-rank", Effect::Fails,
     "a rank's column blocks of one table must be equally wide.",
     "give the blocks one width, or a rank each.", has_two_widths_on_a_rank},
    {.id = "sequence-column-widths",
     .effect = Effect::Fails,
     .reason = "all column blocks of a collection's sequence tables must be equally wide, and {} "
               "has one of another width.",
     .advice = "give these tables one min_partition, and no column_sizes.",
     .holds = [](Ruled t) { return t.is_sequence() && t.is(ShardingType::ColumnWise); },
     .others = table_with_other_block_width},
    {"name-with-dot", Effect::Fails,
     "a table, or a feature with position weights, cannot have a dot in its name.", "rename it.",
     [](Ruled t) {
       return has_dot(t.config.name) ||
              (t.config.feature_processor && std::ranges::any_of(t.config.feature_names, has_dot));
     }},
    {"name-of-module-attribute", Effect::Fails,
     "a table, or a feature with position weights, cannot be named as an attribute of "
     "torch.nn.ModuleDict is.",
     "rename it.",
     [](Ruled t) {
       return is_module_attribute(t.config.name) ||
              (t.config.feature_processor &&
               std::ranges::any_of(t.config.feature_names, is_module_attribute));
     }},
    {.id = "pool-negative-shard",
     .effect = Effect::Fails,
     .reason = "the pool's last shard gets a negative size.",
     .advice = "choose a pool_size that the ranks divide.",
     .holds_for_pool =
         [](const PoolConfig& pool, std::int32_t rank_count) {
           const std::int64_t block = (pool.pool_size - 1) / rank_count + 1;
           return rank_count - 1 > pool.pool_size / block;
         }},
};

}  // namespace

std::span<const PeerRule> torchrec_faults() { return kTorchRecRules; }

}  // namespace shardsim::sim::targets
