#include "tools/tune_zch/advice.h"

#include <fmt/core.h>

#include <algorithm>
#include <filesystem>

#include "shardsim/core/names.h"
#include "shardsim/core/text.h"
#include "shardsim/plan/arithmetic.h"
#include "shardsim/report/remap_figures.h"
#include "shardsim/scenario/batches/data_file.h"
#include "shardsim/scenario/format/document.h"
#include "shardsim/scenario/format/format.h"

namespace shardsim::sim::tuning {
namespace {

constexpr double kNotableShare = 0.05;
constexpr std::int64_t kFewSteps = 20;

std::string hit_percentage(const RemapCounts& counts) { return as_percentage(hit_rate_of(counts)); }

std::string doubt_about(const FeatureTuning& tuned) {
  if (tuned.is_confirmed() != false) return {};
  const Trial& best = tuned.best_later();
  return fmt::format(
      "the choice did not hold up: in the later steps it hits {}, and {} with {} hits {}. The ids "
      "drift, so prefer that one or tune on recent data",
      hit_percentage(tuned.recommended().later), settings_of(best), counted(best.slots, "row"),
      hit_percentage(best.later));
}

std::string rare_repeats_of(const FeatureTuning& tuned) {
  const RemapCounts& counts = tuned.recommended().whole;
  if (counts.ids == 0) return "the feature has no ids, so any table will do";
  const double ceiling = rate_of(tuned.unlimited.whole, counts);
  if (ceiling >= kNotableShare) return {};
  return fmt::format(
      "only {} of the ids were seen in an earlier step, so no table can learn much from them. "
      "Consider leaving the feature out",
      as_percentage(ceiling));
}

std::string forgetting_of(const FeatureTuning& tuned) {
  const Trial& trial = tuned.recommended();
  if (trial.whole.evictions == 0 || trial.slots >= tuned.profile.distinct_count) return {};
  return fmt::format(
      "{} serve {} ids only because the ids come and go in this order. An evicted id loses what it "
      "learnt, so shuffled data, a second epoch or evaluation on old ids needs about a row for "
      "each",
      counted(trial.slots, "row"), with_commas(tuned.profile.distinct_count));
}

std::string skew_of(const Trial& trial, const Options& options) {
  if (trial.busiest_share() <= (1 + 1.0 / options.world_size) / 2 || options.world_size == 1)
    return {};
  return fmt::format(
      "one rank gets {} of the ids even with the recommended settings, so row-wise sharding does "
      "not spread this feature's work",
      as_percentage(trial.busiest_share()));
}

std::string default_routing_of(const FeatureTuning& tuned, const Options& options) {
  const Trial& trial = tuned.torchrec.default_routing;
  if (trial.whole.ids == 0) return {};
  if (options.world_size == 1) {
    // No cluster has so many ranks that its first would take less.
    if (tuned.profile.largest_id >= INT64_MAX >> 16) return {};
    return "on several ranks, TorchRec's default input_hash_size would send all these ids to rank "
           "0 and leave the other ranks' rows unused. Tune again with your --world";
  }
  const double first_share = rate_of(trial.ids_per_rank.front(), trial.whole);
  if (first_share < tuned.torchrec.recommended().busiest_share() + kNotableShare && first_share < 1)
    return {};
  const RemapCounts& spread = tuned.torchrec.recommended().whole;
  return fmt::format(
      "TorchRec's default input_hash_size sends {} of these ids to rank 0 of {}, {}. Pass the "
      "input_hash_size given here",
      as_percentage(first_share), options.world_size,
      trial.whole.hits < spread.hits
          ? fmt::format("and then they hit {} instead of {}", hit_percentage(trial.whole),
                        hit_percentage(spread))
          : "which then does the other ranks' work");
}

std::string one_miss_row_of(const FeatureTuning& tuned) {
  const RemapCounts& counts = tuned.torchrec.recommended().whole;
  const double share = rate_of(counts.misses, counts);
  if (share < kNotableShare) return {};
  return fmt::format(
      "{} of the ids miss under TorchRec's rules. It ignores mch_size, so every miss reads and "
      "trains one row of its rank, and the model cannot tell those ids apart. Misses come from too "
      "small a zch_size, too long an eviction_interval or a capped history",
      as_percentage(share));
}

std::string empty_shard_of(const FeatureTuning& tuned, const Options& options) {
  const Trial& trial = tuned.torchrec.recommended();
  const std::int64_t block = divide_rounding_up(trial.slots, options.world_size);
  if (block * (options.world_size - 1) >= trial.slots) {
    return fmt::format(
        "TorchRec refuses {} on {} ranks, because the last would have none. Use a multiple of the "
        "world size",
        counted(trial.slots, "row"), options.world_size);
  }
  return {};
}

std::string capped_history_of(const FeatureTuning& tuned) {
  const Trial& capped = tuned.torchrec.recommended();
  const auto uncapped = std::ranges::find_if(tuned.trials, [&](const Trial& trial) {
    return trial.slots == capped.slots && settings_of(trial) == settings_of(capped);
  });
  if (uncapped == tuned.trials.end() ||
      hit_rate_of(uncapped->whole) < hit_rate_of(capped.whole) + kNotableShare)
    return {};
  return fmt::format(
      "the same settings hit {} under TorchRec's rules and {} under shardsim's. TorchRec sizes "
      "each rank's history by its share of the first batch, and a rank that gets none of it never "
      "admits an id. Start with a typical batch",
      hit_percentage(capped.whole), hit_percentage(uncapped->whole));
}

// A list of one is written as its string.
std::string strings_key(const char* key, std::vector<std::string> texts) {
  std::erase(texts, "");
  if (texts.empty()) return "";
  for (std::string& text : texts) text = toml_string(text);
  return texts.size() == 1 ? fmt::format("{} = {}\n", key, texts.front())
                           : fmt::format("{} = [{}]\n", key, joined(texts, ", "));
}

std::string data_toml(const Tuning& tuning) {
  const ColumnOptions& columns = tuning.options.columns;
  std::vector<std::string> paths = tuning.options.paths;
  for (std::string& path : paths) path = data_path_from(std::filesystem::current_path(), path);
  const std::optional<double> threshold = columns.label_threshold;
  return "\n[data]\n" + strings_key("path", paths) + strings_key("label", {columns.label}) +
         (threshold ? fmt::format("label_threshold = {}\n", *threshold) : "") +
         strings_key("dense", columns.dense) +
         strings_key("bag_separator", {columns.bag_separator}) +
         strings_key("text_columns", columns.text_columns) +
         strings_key("sort_by", {tuning.data.sorted_by});
}

std::string table_toml(const FeatureTuning& tuned, const Options& options) {
  const Trial& trial = tuned.recommended();
  const ManagedCollisionConfig& config = trial.config;
  std::string toml = fmt::format(
      "\n[[tables]]\nname = {}\nnum_embeddings = {}\nembedding_dim = {}\nsharding_type = "
      "\"row_wise\"\nmanaged_collision = {{ kind = \"{}\"",
      toml_string(tuned.feature), trial.slots, options.embedding_dim, name_of(config.kind));
  if (!trial.is(CollisionKind::Hash))
    toml += fmt::format(", eviction_policy = \"{}\"", name_of(config.eviction_policy));
  if (trial.is(CollisionKind::Mch)) {
    toml += fmt::format(", eviction_interval = {}, mch_size = {}", config.eviction_interval,
                        config.mch_size);
  } else if (config.eviction_policy != EvictionPolicy::None) {
    toml += fmt::format(", single_ttl = {}", config.single_ttl);
  }
  return toml + " }\n";
}

}  // namespace

std::vector<Caution> cautions_of(const Tuning& tuning) {
  std::vector<Caution> cautions;
  cautions.reserve(tuning.data.warnings.size());
  for (const std::string& warning : tuning.data.warnings) cautions.push_back({"data", "", warning});
  if (tuning.data.step_count < kFewSteps) {
    cautions.push_back({"few-steps", "",
                        fmt::format("the file makes only {}, too few to choose by. Give more data, "
                                    "or a smaller --batch-size",
                                    counted(tuning.data.step_count, "step"))});
  }
  for (const FeatureTuning& tuned : tuning.features) {
    const auto warn = [&](const char* kind, std::string message) {
      if (!message.empty()) cautions.push_back({kind, tuned.feature, std::move(message)});
    };
    warn("not-confirmed", doubt_about(tuned));
    warn("rare-repeats", rare_repeats_of(tuned));
    warn("one-pass-only", forgetting_of(tuned));
    warn("skewed-routing", skew_of(tuned.recommended(), tuning.options));
    warn("torchrec-default-routing", default_routing_of(tuned, tuning.options));
    warn("torchrec-one-miss-row", one_miss_row_of(tuned));
    warn("torchrec-capped-history", capped_history_of(tuned));
    warn("torchrec-empty-shard", empty_shard_of(tuned, tuning.options));
  }
  return cautions;
}

std::string settings_of(const Trial& trial) {
  const ManagedCollisionConfig& config = trial.config;
  if (trial.is(CollisionKind::Hash)) return "plain hashing";
  std::string text = fmt::format("{} {}", name_of(config.kind), name_of(config.eviction_policy));
  if (trial.is(CollisionKind::Mch)) {
    text += fmt::format(", interval {}", config.eviction_interval);
    if (config.mch_size > 0) text += fmt::format(", mch_size {}", config.mch_size);
  } else if (config.eviction_policy != EvictionPolicy::None) {
    text += fmt::format(", ttl {}", config.single_ttl);
  }
  return text;
}

std::string scenario_toml(const Tuning& tuning) {
  const Options& options = tuning.options;
  std::string toml =
      fmt::format("format = {}\nworld_size = {}\nbatch_size = {}\n{}", kScenarioFormat,
                  options.world_size, options.batch_size, data_toml(tuning));
  toml +=
      "\n[model]\nshuffle_buffer = 1  # keeps the order that was replayed\nholdout = 0.0       # "
      "raise it to evaluate\n";
  for (std::size_t i = 0; i < tuning.features.size(); ++i) {
    toml += table_toml(tuning.features[i], options);
    if (!tuning.data.summary.features.at(i).weights.empty()) toml += "weighted = true\n";
  }
  return toml;
}

std::string torchrec_policy_of(const Trial& trial) {
  const EvictionPolicy policy = trial.config.eviction_policy;
  if (policy == EvictionPolicy::DistanceLfu) return "DistanceLFU_EvictionPolicy";
  return policy == EvictionPolicy::Lfu ? "LFU_EvictionPolicy" : "LRU_EvictionPolicy";
}

std::string torchrec_module_of(const Trial& trial, const Options& options) {
  std::string call = fmt::format(
      "MCHManagedCollisionModule(zch_size={}, device=device, eviction_policy={}(), "
      "eviction_interval={}",
      trial.slots, torchrec_policy_of(trial), trial.config.eviction_interval);
  if (options.world_size > 1) {
    call += fmt::format(", input_hash_size={}, buckets={}", trial.config.input_hash_size,
                        options.world_size);
  }
  return call + ")";
}

}  // namespace shardsim::sim::tuning
