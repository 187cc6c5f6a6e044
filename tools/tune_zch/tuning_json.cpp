#include <algorithm>

#include "shardsim/core/names.h"
#include "shardsim/os/json_values.h"
#include "shardsim/report/json.h"
#include "shardsim/report/remap_figures.h"
#include "tools/tune_zch/advice.h"
#include "tools/tune_zch/tuning_report.h"

namespace shardsim::sim {
namespace {

Json rate_or_null(std::int64_t count, const RemapCounts& counts) {
  return counts.ids > 0 ? Json(rate_of(count, counts)) : Json();
}

Json trial_json(const tuning::Trial& trial) {
  const ManagedCollisionConfig& config = trial.config;
  const bool is_mch = trial.is(CollisionKind::Mch);
  const bool has_ttl = !is_mch && config.eviction_policy != EvictionPolicy::None;
  Json json = {{"kind", name_of(config.kind)},
               {"eviction_policy", name_of(config.eviction_policy)},
               {"eviction_interval", is_mch ? Json(config.eviction_interval) : Json()},
               {"single_ttl", has_ttl ? Json(config.single_ttl) : Json()},
               {"num_embeddings", trial.slots},
               {"zch_size", trial.slots - config.mch_size},
               {"mch_size", config.mch_size}};
  if (config.input_hash_size > 0) json["input_hash_size"] = config.input_hash_size;
  for (const auto& [name, rate] : named_rates(trial.whole)) json[name] = rate;
  for (const auto& [name, count] : named_counts(trial.whole)) json[name] = count;
  json["best_possible_hit_rate"] = rate_of(trial.bound.whole, trial.whole);
  json["earlier_hit_rate"] = rate_or_null(trial.earlier.hits, trial.earlier);
  json["later_hit_rate"] = rate_or_null(trial.later.hits, trial.later);
  json["memory_bytes"] = trial.memory_bytes;
  json["remap_seconds"] = trial.cpu_seconds;
  json["ids_per_rank"] = trial.ids_per_rank;
  Json& curve = json["hit_rate_over_time"];
  for (const RemapCounts& stretch : trial.over_time)
    curve.push_back(rate_or_null(stretch.hits, stretch));
  return json;
}

Json tuned_feature_json(const tuning::FeatureTuning& tuned, const tuning::Options& options) {
  const tuning::Trial& chosen = tuned.recommended();
  Json json = {{"feature", tuned.feature},
               {"ids", tuned.profile.id_count},
               {"distinct_ids", tuned.profile.distinct_count},
               {"unlimited_hit_rate", rate_of(tuned.unlimited.whole, chosen.whole)},
               {"recommended", trial_json(chosen)},
               {"confirmed", value_or_null(tuned.is_confirmed())},
               {"plain_hashing_is_as_good", chosen.is(CollisionKind::Hash)},
               {"candidates", array_of(tuned.trials, trial_json)}};
  for (const tuning::SizeBound& size : tuned.sizes) {
    json["best_possible"].push_back(
        {{"num_embeddings", size.slots},
         {"hit_rate", rate_of(size.bound.whole, chosen.whole)},
         {"earlier_hit_rate", rate_or_null(size.bound.earlier, chosen.earlier)},
         {"later_hit_rate", rate_or_null(size.bound.later, chosen.later)}});
  }
  const tuning::TorchRecTrials& torchrec = tuned.torchrec;
  json["torchrec"] = {{"python", tuning::torchrec_module_of(torchrec.recommended(), options)},
                      {"recommended", trial_json(torchrec.recommended())},
                      {"with_default_input_hash_size", trial_json(torchrec.default_routing)},
                      {"candidates", array_of(torchrec.trials, trial_json)}};
  return json;
}

}  // namespace

std::string tuning_json(const tuning::Tuning& tuning) {
  const tuning::Replayed& data = tuning.data;
  Json features = Json::array();
  for (const tuning::FeatureTuning& tuned : tuning.features)
    features.push_back(tuned_feature_json(tuned, tuning.options));
  const auto widest = std::ranges::max_element(
      tuning.features, {},
      [](const tuning::FeatureTuning& tuned) { return tuned.profile.distinct_count; });
  const Json& foremost = features[widest - tuning.features.begin()];
  Json json = {{"format", kJsonFormat},
               {"ok", true},
               {"file", tuning.options.paths.front()},
               {"data", data_summary_json(data.summary)},
               {"world_size", tuning.options.world_size},
               {"batch_size", tuning.options.batch_size},
               {"samples", data.sample_count},
               {"steps", data.step_count},
               {"earlier_steps", data.earlier_step_count},
               {"sorted_by", text_or_null(data.sorted_by)},
               {"scenario", tuning::scenario_toml(tuning)},
               {"warnings", Json::array()}};
  for (const tuning::Caution& caution : tuning::cautions_of(tuning)) {
    json["warnings"].push_back({{"kind", caution.kind},
                                {"feature", text_or_null(caution.feature)},
                                {"message", caution.message}});
  }
  for (const char* key : {"feature", "recommended", "candidates"}) json[key] = foremost[key];
  json["features"] = std::move(features);
  return json_line(json) + "\n";
}

}  // namespace shardsim::sim
