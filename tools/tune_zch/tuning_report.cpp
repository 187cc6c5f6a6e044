#include "tools/tune_zch/tuning_report.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <sstream>

#include "shardsim/core/names.h"
#include "shardsim/core/text.h"
#include "shardsim/report/data_summary.h"
#include "shardsim/report/document.h"
#include "shardsim/report/html/html_report.h"
#include "shardsim/report/remap_figures.h"
#include "shardsim/scenario/batches/data_file.h"
#include "tools/tune_zch/advice.h"

namespace shardsim::sim {
namespace {

using tuning::FeatureTuning;
using tuning::Trial;

constexpr std::size_t kMostDetailedFeatures = 3;

Cell share_cell(std::int64_t count, const RemapCounts& counts, Tone tone = Tone::Plain) {
  return counts.ids > 0 ? figure(as_percentage(rate_of(count, counts)), tone)
                        : figure("-", Tone::Quiet);
}

Cell hits_cell(const RemapCounts& counts) { return share_cell(counts.hits, counts); }

/// The trial of a kind and size that did best in the earlier steps.
const Trial& leader_of(const FeatureTuning& tuned, CollisionKind kind, std::int64_t slots) {
  return *std::ranges::max_element(tuned.trials, {}, [&](const Trial& trial) {
    return trial.is(kind) && trial.slots == slots ? trial.earlier.hits : -1;
  });
}

void add_size_table(Page& page, const FeatureTuning& tuned) {
  std::vector<TextRow> rows = {
      title_row({"rows", "plain hashing", "best mch", "best mpzch", "best possible"}, 0)};
  for (const tuning::SizeBound& size : tuned.sizes) {
    TextRow row{{figure(with_commas(size.slots))}};
    for (const CollisionKind kind :
         {CollisionKind::Hash, CollisionKind::Mch, CollisionKind::Mpzch}) {
      row.cells.push_back(hits_cell(leader_of(tuned, kind, size.slots).whole));
    }
    row.cells.push_back(share_cell(size.bound.whole, tuned.recommended().whole, Tone::Quiet));
    rows.push_back(std::move(row));
  }
  page.blank_line();
  page.line({{"Hit rate by size:"}});
  page.table(rows);
}

TextRow trial_row(const Trial& trial, bool is_chosen) {
  const RemapCounts& counts = trial.whole;
  const double nanoseconds =
      1e9 * trial.cpu_seconds / static_cast<double>(std::max<std::int64_t>(counts.ids, 1));
  const double imbalance = trial.busiest_share() * static_cast<double>(trial.ids_per_rank.size());
  return {{{(is_chosen ? "* " : "  ") + tuning::settings_of(trial),
            is_chosen ? Tone::Good : Tone::Plain},
           hits_cell(counts),
           hits_cell(trial.later),
           share_cell(counts.collisions(), counts),
           figure(with_commas(counts.evictions)),
           figure(as_bytes(trial.memory_bytes)),
           figure(fmt::format("{:.0f}", nanoseconds)),
           figure(fmt::format("{:.2f}", imbalance))}};
}

void add_trial_table(Page& page, const FeatureTuning& tuned) {
  const Trial& chosen = tuned.recommended();
  std::vector<const Trial*> trials;
  for (const Trial& trial : tuned.trials) {
    if (trial.slots == chosen.slots) trials.push_back(&trial);
  }
  std::ranges::sort(trials, {}, [](const Trial* trial) {
    const ManagedCollisionConfig& config = trial->config;
    return std::tuple(!trial->is(CollisionKind::Hash), config.kind, config.eviction_policy,
                      config.mch_size, config.eviction_interval, config.single_ttl);
  });
  const tuning::HitBound& bound = tuned.bound_at(chosen.slots);
  std::vector<TextRow> rows = {
      title_row({"", "hits", "later", "collide", "evictions", "memory", "ns/id", "skew"}, 1),
      {{{"  best possible", Tone::Quiet},
        share_cell(bound.whole, chosen.whole, Tone::Quiet),
        share_cell(bound.later, chosen.later, Tone::Quiet)}}};
  for (const Trial* trial : trials) rows.push_back(trial_row(*trial, trial == &chosen));
  page.blank_line();
  page.line({{fmt::format("With {}:", counted(chosen.slots, "row"))}});
  page.table(rows);
  page.paragraph({},
                 {"As in TorchRec, `collide` takes in the repeats of an id in the step that admits "
                  "it, so it is above 0 even where no row is shared.",
                  Tone::Quiet},
                 2);
}

std::string verdict_on(const FeatureTuning& tuned) {
  const Trial& chosen = tuned.recommended();
  std::string verdict =
      fmt::format("{}, with {}. ", tuning::settings_of(chosen), counted(chosen.slots, "row"));
  if (chosen.is(CollisionKind::Hash)) {
    verdict += "Plain hashing is as good as managed collision here. ";
  }
  if (!tuned.is_confirmed()) return verdict + "There are no later ids to confirm it on.";
  return verdict + fmt::format("{} on the later steps: it hits {}, and the best tried {}.",
                               tuned.is_confirmed() == true ? "Confirmed" : "Not confirmed",
                               as_percentage(hit_rate_of(chosen.later)),
                               as_percentage(hit_rate_of(tuned.best_later().later)));
}

void add_feature_details(Page& page, const FeatureTuning& tuned) {
  page.heading(
      tuned.feature,
      fmt::format("{}, {} distinct; {} would hit with a row for each",
                  counted(tuned.profile.id_count, "id"), with_commas(tuned.profile.distinct_count),
                  as_percentage(rate_of(tuned.unlimited.whole, tuned.recommended().whole))));
  if (tuned.sizes.size() > 1) add_size_table(page, tuned);
  add_trial_table(page, tuned);
  page.blank_line();
  page.paragraph({"recommended: ", Tone::Good}, {verdict_on(tuned)}, 0);
}

void add_choices(Page& page, const tuning::Tuning& tuning) {
  std::vector<TextRow> rows = {title_row(
      {"feature", "recommended", "rows", "distinct", "hits", "hashing", "possible", "confirmed"},
      2)};
  for (const FeatureTuning& tuned : tuning.features) {
    const Trial& chosen = tuned.recommended();
    const std::optional<bool> confirmed = tuned.is_confirmed();
    rows.push_back(
        {{{tuned.feature},
          {tuning::settings_of(chosen)},
          figure(with_commas(chosen.slots)),
          figure(with_commas(tuned.profile.distinct_count)),
          hits_cell(chosen.whole),
          hits_cell(leader_of(tuned, CollisionKind::Hash, chosen.slots).whole),
          share_cell(tuned.bound_at(chosen.slots).whole, chosen.whole, Tone::Quiet),
          confirmed == false ? figure("no", Tone::Caution) : figure(confirmed ? "yes" : "-")}});
  }
  page.blank_line();
  page.table(rows);
  page.blank_line();
  page.paragraph({},
                 {"Where plain hashing is recommended, it is as good as managed collision. "
                  "--feature NAME shows all that was tried for one feature."},
                 0);
}

void add_settings(Page& page, const tuning::Tuning& tuning) {
  page.heading("For shardsim", "a scenario; if the file has labels, `train` logs these hit rates");
  std::istringstream toml(tuning::scenario_toml(tuning));
  for (std::string line; std::getline(toml, line);) page.line({{line}});

  page.heading("For TorchRec", "measured under its rules; give each table zch_size rows");
  for (const FeatureTuning& tuned : tuning.features) {
    const Trial& trial = tuned.torchrec.recommended();
    page.line(
        {{fmt::format("# {}: hits {}{}", tuned.feature, as_percentage(hit_rate_of(trial.whole)),
                      tuned.recommended().is(CollisionKind::Hash)
                          ? "; a plain table of id % zch_size does as well"
                          : ""),
          Tone::Quiet}});
    page.line({{tuning::torchrec_module_of(trial, tuning.options)}});
  }
}

/// A warning that many features share is spelt out for the first alone.
void add_cautions(Page& page, const tuning::Tuning& tuning) {
  const std::vector<tuning::Caution> cautions = tuning::cautions_of(tuning);
  std::map<std::string, std::vector<std::string>> features_by_kind;
  for (const tuning::Caution& caution : cautions)
    features_by_kind[caution.kind].push_back(caution.feature);
  if (!cautions.empty()) page.blank_line();
  for (const tuning::Caution& caution : cautions) {
    std::string text = caution.feature.empty()
                           ? caution.message
                           : printable(caution.feature) + ": " + caution.message;
    const std::span<const std::string> alike = features_by_kind[caution.kind];
    if (!caution.feature.empty() && alike.size() > 1 &&
        tuning.features.size() > kMostDetailedFeatures) {
      if (caution.feature != alike.front()) continue;
      text += ". Likewise " + printable(joined(alike.subspan(1), ", "));
    }
    page.paragraph({"warning: ", Tone::Caution}, {text}, 0);
  }
}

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

/// Four places tell rates apart, and take a third of the room of seventeen.
void shorten_rates(Json& data) {
  if (data.is_number_float()) data = std::round(data.get<double>() * 1e4) / 1e4;
  if (!data.is_structured()) return;
  for (Json& member : data) shorten_rates(member);
}

/// Only what the page draws of a feature.
Json feature_for_page(Json feature, const tuning::FeatureTuning& tuned) {
  Json trials = Json::array();
  for (const Json& candidate : feature["candidates"]) {
    const tuning::Trial& trial = tuned.trials[trials.size()];
    Json data = {{"settings", tuning::settings_of(trial)}};
    for (const char* key : {"kind", "num_embeddings", "hit_rate", "earlier_hit_rate",
                            "later_hit_rate", "collision_rate", "memory_bytes"}) {
      data[key] = candidate.at(key);
    }
    if (trial.slots == tuned.recommended().slots)
      data["over_time"] = candidate.at("hit_rate_over_time");
    trials.push_back(std::move(data));
  }
  feature["candidates"] = std::move(trials);
  feature["recommended"] = tuned.chosen;
  feature["torchrec"] = Json{{"python", feature["torchrec"]["python"]},
                             {"hit_rate", feature["torchrec"]["recommended"]["hit_rate"]}};
  shorten_rates(feature);
  return feature;
}

}  // namespace

void add_tuning_report(Page& page, const tuning::Tuning& tuning) {
  const tuning::Replayed& data = tuning.data;
  const std::string order = !data.sorted_by.empty() ? "sorted by " + data.sorted_by
                            : data.is_in_time_order ? "already in time order"
                                                    : "in the file's order";
  page.heading(name_of_data(tuning.options.paths),
               counted(data.sample_count, "sample") + ", " + order);
  page.paragraph(
      {},
      {fmt::format("{} of {} x {} samples; the first {} choose, and the later {} confirm. A hit is "
                   "an id that owned its row before the step.",
                   counted(data.step_count, "step"), counted(tuning.options.world_size, "rank"),
                   with_commas(tuning.options.batch_size), with_commas(data.earlier_step_count),
                   with_commas(data.step_count - data.earlier_step_count))},
      0);
  add_data_summary(page, data_summary_json(data.summary));
  if (tuning.features.size() > kMostDetailedFeatures) {
    add_choices(page, tuning);
  } else {
    for (const FeatureTuning& tuned : tuning.features) add_feature_details(page, tuned);
  }
  add_settings(page, tuning);
  add_cautions(page, tuning);
}

Json tuning_json(const tuning::Tuning& tuning) {
  const tuning::Replayed& data = tuning.data;
  Json features = Json::array();
  for (const tuning::FeatureTuning& tuned : tuning.features)
    features.push_back(tuned_feature_json(tuned, tuning.options));
  const auto widest = std::ranges::max_element(
      tuning.features, {},
      [](const tuning::FeatureTuning& tuned) { return tuned.profile.distinct_count; });
  const Json& foremost = features[widest - tuning.features.begin()];
  Json json = {{"file", tuning.options.paths.front()},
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
  return json_document(true, std::move(json));
}

std::string tuning_html(const tuning::Tuning& tuning) {
  Page plain(Style{});
  add_tuning_report(plain, tuning);
  Json document = tuning_json(tuning);
  for (const char* repeated : {"feature", "recommended", "candidates"}) document.erase(repeated);
  Json& features = document["features"];
  for (std::size_t i = 0; i < features.size(); ++i) {
    features[i] = feature_for_page(std::move(features[i]), tuning.features[i]);
  }
  return html::page_of(std::move(document),
                       {{"command", "tune-zch"}, {"subject", name_of_data(tuning.options.paths)}},
                       plain);
}

}  // namespace shardsim::sim
