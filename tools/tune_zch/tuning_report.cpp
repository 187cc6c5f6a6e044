#include "tools/tune_zch/tuning_report.h"

#include <fmt/core.h>

#include <algorithm>
#include <map>
#include <sstream>

#include "shardsim/core/text.h"
#include "shardsim/report/data_summary.h"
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
  add_data_summary(page, data.summary);
  if (tuning.features.size() > kMostDetailedFeatures) {
    add_choices(page, tuning);
  } else {
    for (const FeatureTuning& tuned : tuning.features) add_feature_details(page, tuned);
  }
  add_settings(page, tuning);
  add_cautions(page, tuning);
}

}  // namespace shardsim::sim
