// What `--as torchrec` cannot vouch for. The real library is confirmed by running generated cases
// on it, so this is everything that its target skips (python/shardsim/torchrec_target/support.py).
#include <fmt/core.h>

#include <algorithm>

#include "shardsim/core/names.h"
#include "shardsim/core/traits.h"
#include "shardsim/verify/targets/support.h"
#include "tools/torchrec/torchrec_rules.h"

namespace shardsim::sim::targets {
namespace {

// Words, with a space on either side of each.
constexpr std::string_view kConfirmedOptimizers = " sgd adagrad rowwise_adagrad ";
constexpr std::string_view kConfirmedNeeds =
    " hosts mean sequence weighted weighted_mean shared_tables shared_features uneven_batches"
    " empty_batches variable_batch evaluation float_arithmetic dense_kernel empty_shards"
    " uneven_columns weight_decay max_gradient fp16_tables quantized_comms position_weights mch"
    " mch_filters mch_fallback custom_rows ";

/// Sections that are unconfirmed as a whole, or that say nothing about TorchRec's embeddings.
constexpr std::string_view kWholeSections =
    " assumed batches checkpoint collection dropped faults model pools replication topology "
    "tuning ";

/// The keys that are confirmed, that a need or a rule looks at, or that only shardsim has a use
/// for. A table takes the keys of [data] too.
constexpr std::pair<std::string_view, std::string_view> kReviewedKeys[] = {
    {" top ",
     " format world_size local_world_size steps batch_size eval_steps seed arithmetic pipeline"
     " start_batch flat_shard_limit_bytes qcomms optimizer data tables "},
    {" tables data ",
     " name num_embeddings embedding_dim feature_names pooling weighted is_weighted data_type"
     " weight_init_min weight_init_max bounds_check use_index_dedup collection compute_kernel"
     " storage sharding_type sharding_types ranks min_partition row_sizes row_capacities"
     " column_sizes pooling_factor cache_load_factor optimizer managed_collision feature_processor"
     " path format sort_by shuffle_keys bag_length distribution zipf_exponent id_range"
     " samples_per_bag preferred_sharding_types weights label label_threshold dense bag_separator"
     " text_columns "},
    {" optimizer ",
     " type learning_rate lr eps beta1 beta2 weight_decay weight_decay_mode momentum eta"
     " max_gradient max_norm stochastic_rounding "},
    {" managed_collision ",
     " kind eviction_policy input_hash_size read_only_features mch_size eviction_interval"
     " decay_exponent history filter filter_threshold filter_probability total_num_buckets"
     " max_probe single_ttl per_feature_ttl disable_fallback opt_in_prob percent_reserved_slots "},
    {" feature_processor ", " max_length truncate learning_rate lr "},
    {" qcomms ", " forward_precision backward_precision forward_loss_scale backward_loss_scale "},
};

constexpr std::string_view kTryGpu =
    "To find out, run --target torchrec on a machine with GPUs and a CUDA build of FBGEMM.";
constexpr std::string_view kTryOwnJob =
    "To find out, compare your TorchRec job's results with its unsharded model's.";

struct NeedNote {
  std::string_view need;
  std::string_view id;
  std::string_view reason;
  std::string_view advice = kTryOwnJob;
};

constexpr NeedNote kNeedNotes[] = {
    {"pipelines", "pipeline", "its train pipelines were never run.",
     "To find out, compare your TorchRec job's losses with and without the pipeline."},
    {"2D parallel", "2d-needs-cuda", "2D parallel runs on CUDA alone."},
    {"pools", "pools", "its pools were tried for two faults and nothing else."},
    {"checkpoints", "checkpoint",
     "saving and loading a checkpoint was tried for known faults only.",
     "To find out, compare your TorchRec job's outputs before the save and after the load."},
    {"[faults]", "faults", "a slow or dead rank was never tried on it.",
     "Remove [faults] to judge the job without them."},
    {"shuffled_keys", "shuffled-keys",
     "it learns the order of the keys from the first batch, and no other order was tried.",
     "Give every batch the same keys in the same order, and remove data.shuffle_keys."},
    {"bad_ids", "bad-ids",
     "it has neither bounds_check = \"replace\" nor a modulus for each table that reads a feature.",
     "Bring the ids into range before the model gets them, and set bounds_check = \"error\"."},
    {"index_dedup", "index-dedup-needs-cuda", "use_index_dedup runs on CUDA alone.", kTryGpu},
    {"max_norm", "max-norm-needs-cuda", "max_norm is applied on CUDA alone.", kTryGpu},
    {"truncation", "no-truncation", "its position weights do not cut a long bag short.",
     "Truncate the bags before the model gets them, and remove truncate."},
    {"mpzch", "mpzch-needs-cuda", "MPZCH inserts ids on CUDA alone."},
    {"plain_hash", "no-plain-hash", "it has no module for plain hashing.",
     "Hash the ids before the model gets them, and remove managed_collision."},
    {"collision_any_sharding", "collision-sharding", "only row-wise collision tables were run.",
     "Set sharding_type = \"row_wise\"."},
    {"mch_random_filter", "probabilistic-filter",
     "its probabilistic filter draws random numbers that the oracle cannot follow.",
     "Set filter = \"none\" to judge the rest."},
    {"read_only_features", "read-only-features", "read-only features were never run on it.",
     "To find out, check in your TorchRec job that these features change no resident id."},
};

bool has_word(std::string_view words, std::string_view word) {
  return words.find(fmt::format(" {} ", word)) != std::string_view::npos;
}

Unconfirmed unconfirmed_need(std::string_view need) {
  const auto* note = std::ranges::find(kNeedNotes, need, &NeedNote::need);
  if (note == std::end(kNeedNotes)) {
    return {std::string(need), fmt::format("{} was never run on it.", need), kTryOwnJob};
  }
  return {std::string(note->id), std::string(note->reason), note->advice};
}

/// `path` is as in Scenario::locations: "tables[0].optimizer.eps".
bool is_reviewed_key(std::string_view path) {
  const auto first_name = [](std::string_view text) {
    return text.substr(0, text.find_first_of(".["));
  };
  const auto last_name = [&](std::string_view text) {
    return first_name(text.substr(text.rfind('.') + 1));
  };
  if (path.empty() || has_word(kWholeSections, first_name(path))) return true;
  const std::size_t dot = path.rfind('.');
  const std::string_view section =
      dot == std::string_view::npos ? "top" : last_name(path.substr(0, dot));
  return std::ranges::any_of(kReviewedKeys, [&](const auto& entry) {
    return has_word(entry.first, section) && has_word(entry.second, last_name(path));
  });
}

bool is_quantized(const JobTable& t) {
  const QuantizedCommsConfig& qcomms = t.all.config.qcomms;
  return !t.is(ShardingType::DataParallel) && (qcomms.forward_precision != Precision::Fp32 ||
                                               qcomms.backward_precision != Precision::Fp32);
}

bool pools_row_shards(const JobTable& t) {
  return splits_rows(t.plan.sharding_type) && !t.is_sequence();
}

bool is_rounded_elsewhere(const JobTable& t) {
  const QuantizedCommsConfig& qcomms = t.all.config.qcomms;
  const bool rounds_sums = pools_row_shards(t) && (qcomms.forward_precision != Precision::Fp32 ||
                                                   !t.is(ShardingType::RowWise));
  return is_quantized(t) && (t.all.plan.world.size == 1 || qcomms.forward_loss_scale != 1 ||
                             qcomms.backward_loss_scale != 1 || t.is_mean() ||
                             t.config.optimizer.max_gradient > 0 || rounds_sums);
}

bool has_unused_setting(const JobTable& t) {
  const OptimizerConfig& o = t.config.optimizer;
  if (t.uses(OptimizerType::RowwiseAdagrad)) {
    return o.weight_decay != 0 && o.weight_decay_mode == WeightDecayMode::None;
  }
  return !traits_of(o.type).uses.weight_decay &&
         (o.weight_decay != 0 || o.max_norm > 0 || o.momentum != OptimizerConfig().momentum);
}

/// The planner may put a table on any rank, unless its keys say where.
bool may_share_rank(const JobTable& t, std::size_t other) {
  const auto is_placed = [&](std::size_t index) {
    return !t.job.is_open(index) && !t.all.config.tables[index].ranks.empty();
  };
  if (!is_placed(t.index) || !is_placed(other)) return true;
  const std::vector<Shard>& theirs = t.all.plan.tables[other].shards;
  return std::ranges::find_first_of(t.plan.shards, theirs, {}, &Shard::rank, &Shard::rank) !=
         t.plan.shards.end();
}

bool meets_another_kernel(const JobTable& t) {
  return std::ranges::any_of(t.collection().tables, [&](const TypedTable& other) {
    return t.job.kernels[other.index] != t.job.kernels[t.index] &&
           (other.types & type_set(t.plan.sharding_type)).any() &&
           t.all.config.tables[other.index].compute_kernel != ComputeKernel::Dense &&
           may_share_rank(t, other.index);
  });
}

constexpr std::string_view kNeedsSyncCollectives =
    "row shards were run on uneven or variable batches only with set_use_sync_collectives(True). "
    "Its default collectives raise an error on gloo, and were not tried on NCCL.";

constexpr PeerRule kUnconfirmedCombinations[] = {
    {"optimizer-needs-cuda", Effect::Unchecked, "its fused Adam, LAMB and LARS run on CUDA alone.",
     kTryGpu,
     [](const JobTable& t) {
       return !t.is_dense() && !has_word(kConfirmedOptimizers, name_of(t.config.optimizer.type));
     }},
    {"dense-optimizer", Effect::Unchecked,
     "it leaves a dense or data-parallel table to your own optimizer, and only plain sgd, adagrad "
     "and rowwise_adagrad were run so.",
     kTryOwnJob,
     [](const JobTable& t) {
       const OptimizerConfig& o = t.config.optimizer;
       return t.is_dense() && (!has_word(kConfirmedOptimizers, name_of(o.type)) ||
                               o.weight_decay != 0 || o.max_gradient > 0 || o.max_norm > 0);
     }},
    {"unused-optimizer-setting", Effect::Unchecked,
     "shardsim ignores weight_decay, momentum or max_norm under this optimizer, so TorchRec was "
     "never given it.",
     "Remove it, from your job too.", has_unused_setting},
    {"dense-fp16", Effect::Unchecked,
     "it trains a dense or data-parallel fp16 table in fp16, which the oracle does not model.",
     kTryOwnJob,
     [](const JobTable& t) { return t.is_dense() && t.config.data_type == Precision::Fp16; }},
    {"dense-width", Effect::Unchecked, "only widths that 4 divides were run.", kTryOwnJob,
     [](const JobTable& t) {
       return t.is_dense() && std::ranges::any_of(t.plan.shards, [](const Shard& shard) {
                return shard.columns.size() % 4 != 0;
              });
     }},
    {"unplaced-column-blocks", Effect::Unchecked,
     "blocks of different widths must not share a rank, and the table does not say where they go.",
     "Give its sharding_type and ranks.",
     [](const JobTable& t) {
       const std::vector<std::int64_t>& sizes = t.config.column_sizes;
       return t.config.ranks.empty() &&
              std::ranges::adjacent_find(sizes, std::ranges::not_equal_to()) != sizes.end();
     }},
    {"rows-beyond-32-bits", Effect::Unchecked,
     "no table was run whose row numbers need more than 32 bits.", kTryOwnJob,
     [](const JobTable& t) { return t.config.num_embeddings > INT32_MAX; }},
    {"eviction-reset-needs-cuda", Effect::Unchecked,
     "it resets row-wise Adagrad's state after an eviction on CUDA alone.", kTryGpu,
     [](const JobTable& t) { return t.is_managed() && t.uses(OptimizerType::RowwiseAdagrad); }},
    {"uvm-needs-cuda", Effect::Unchecked, "the UVM kernels run on CUDA alone.", kTryGpu,
     [](const JobTable& t) { return t.config.compute_kernel > ComputeKernel::Dense; }},
    {"bf16-needs-cuda", Effect::Unchecked, "bf16 collectives run on CUDA alone.", kTryGpu,
     [](const JobTable& t) {
       const QuantizedCommsConfig& qcomms = t.all.config.qcomms;
       return is_quantized(t) && (qcomms.forward_precision == Precision::Bf16 ||
                                  qcomms.backward_precision == Precision::Bf16);
     }},
    {"quantized-rounding", Effect::Unchecked,
     "with a mean, a loss scale, clipping, sums of row shards or one rank, its quantised "
     "collectives round at other points than the oracle models.",
     kTryOwnJob, is_rounded_elsewhere},
    {"late-clipping", Effect::Unchecked,
     "it clips the gradient of a row-sharded mean or a variable batch after dividing or summing "
     "it, which the oracle does not model.",
     kTryOwnJob,
     [](const JobTable& t) {
       return t.config.optimizer.max_gradient > 0 &&
              ((t.is_mean() && pools_row_shards(t)) || t.job.batches.is_variable);
     }},
    {"no-positions-under-collision", Effect::Unchecked,
     "it has no module with both managed collision and a feature processor.",
     "Remove one of them to judge the rest.",
     [](const JobTable& t) { return t.config.feature_processor && t.is_managed(); }},
    {"shared-position-weights", Effect::Unchecked,
     "it keeps position weights by feature, so two tables of a collection cannot each have some.",
     "Give each table its own copy of the feature, or its own collection.",
     [](const JobTable& t) { return t.config.feature_processor && t.shares_feature(); }},
    {"variable-batch-needs-cuda", Effect::Unchecked,
     "a variable batch runs on CUDA alone where a rank's tables differ in pooling, data type or "
     "optimizer.",
     kTryGpu,
     [](const JobTable& t) {
       return t.job.batches.is_variable && !t.is_sequence() && !t.is_dense() &&
              meets_another_kernel(t);
     }},
    {"variable-batch-over-row-shards", Effect::Unchecked, kNeedsSyncCollectives, kTryGpu,
     [](const JobTable& t) { return pools_row_shards(t) && t.job.batches.is_variable; }},
    {.id = "uneven-batches-over-row-shards",
     .effect = Effect::Unchecked,
     .reason = kNeedsSyncCollectives,
     .advice = kTryGpu,
     .holds = [](const JobTable& t) { return pools_row_shards(t) && t.all.plan.world.size > 1; },
     .step_by_sizes = [](const JobTable& t) { return t.job.batches.uneven; }},
};

}  // namespace

std::span<const PeerRule> unconfirmed_combinations() { return kUnconfirmedCombinations; }

std::vector<Unconfirmed> unconfirmed_in(const PlannedCase& planned) {
  std::vector<Unconfirmed> found;
  for (const std::span<const CaseNeed> needs : {case_needs(), needs_beyond_protocol()}) {
    for (const CaseNeed& need : needs) {
      if (has_word(kConfirmedNeeds, need.feature) || !need.holds(planned.scenario)) continue;
      found.push_back(unconfirmed_need(need.feature));
    }
  }
  // The steps may not have been drawn, so any of them may have such a need.
  for (const StepNeed& need : step_needs()) {
    if (!has_word(kConfirmedNeeds, need.feature)) found.push_back(unconfirmed_need(need.feature));
  }
  for (const auto& entry : planned.scenario.locations) {
    if (is_reviewed_key(entry.first)) continue;
    found.push_back(
        {"unreviewed-key", fmt::format("{} was never tried on it.", entry.first), kTryOwnJob});
  }
  return found;
}

std::vector<Unconfirmed> unconfirmed_in(const PlannedTable& table) {
  std::vector<Unconfirmed> found;
  for (const TableNeed& need : table_needs()) {
    if (has_word(kConfirmedNeeds, need.feature) || !need.holds(table)) continue;
    found.push_back(unconfirmed_need(need.feature));
  }
  return found;
}

Unconfirmed unconfirmed_checkpoint() { return unconfirmed_need("checkpoints"); }

}  // namespace shardsim::sim::targets
