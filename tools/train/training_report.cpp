#include "tools/train/training_report.h"

#include <fmt/core.h>

#include <algorithm>

#include "shardsim/core/text.h"
#include "shardsim/os/json_values.h"
#include "shardsim/report/data_summary.h"
#include "shardsim/report/document.h"
#include "shardsim/report/remap_figures.h"
#include "shardsim/report/terminal.h"
#include "shardsim/verify/unchecked.h"

namespace shardsim::sim {
namespace {

Cell metric_cell(std::optional<double> value, const char* otherwise) {
  return value ? figure(fmt::format("{:.4f}", *value)) : figure(otherwise, Tone::Quiet);
}

TextRow epoch_row(const EpochResult& epoch) {
  const Metrics& evaluation = epoch.evaluation;
  const char* missing = evaluation.samples == 0 ? "-" : "undefined";
  const auto ids = std::ranges::minmax(epoch.unique_ids_per_rank);
  return {
      {figure(std::to_string(epoch.epoch)), figure(with_commas(epoch.samples)),
       metric_cell(epoch.train_loss, "-"), metric_cell(evaluation.loss, missing),
       metric_cell(evaluation.auc, missing), metric_cell(evaluation.normalized_entropy, missing),
       figure(with_commas(ids.min) + (ids.min < ids.max ? " to " + with_commas(ids.max) : ""))}};
}

std::vector<std::string> training_warnings(const TrainingJob& job, const TrainingResult& result) {
  std::vector<std::string> warnings = job.warnings;
  if (job.held_out_samples == 0 && job.model.holdout > 0) {
    warnings.emplace_back("the file is so short that no sample was held out");
  } else if (job.held_out_samples > 0 && !result.epochs.empty() &&
             !result.epochs.front().evaluation.auc) {
    warnings.emplace_back(
        "the held-out samples all have one label, so AUC and normalised entropy are undefined");
  }
  return warnings;
}

std::vector<Unchecked> unchecked_of(const TrainingJob& job, const TrainingResult& result) {
  if (!job.trains() || result.divergence) return {};
  std::vector<Unchecked> unchecked = ignored_optimizer_keys(job.scenario);
  const std::int64_t start_batch = job.scenario.start_batch;
  if (start_batch > 0 && start_batch >= result.epochs.back().last_training_step) {
    unchecked.push_back(unreached_start_batch(job.scenario));
  }
  return unchecked;
}

Json collision_json(const TrainingJob& job, const EpochResult& epoch) {
  Json tables = Json::array();
  for (std::size_t table = 0; table < epoch.remaps.size(); ++table) {
    if (!job.embeddings.tables[table].managed_collision) continue;
    Json entry = {{"table", job.embeddings.tables[table].name}};
    for (const auto& [name, count] : named_counts(epoch.remaps[table])) entry[name] = count;
    for (const auto& [name, rate] : named_rates(epoch.remaps[table])) entry[name] = rate;
    tables.push_back(std::move(entry));
  }
  return tables;
}

void add_collision_table(Page& page, const TrainingJob& job, const EpochResult& epoch) {
  std::vector<TextRow> rows = {title_row({fmt::format("table, in epoch {}", epoch.epoch), "kind",
                                          "hits", "collisions", "misses", "evictions"},
                                         2)};
  for (std::size_t table = 0; table < epoch.remaps.size(); ++table) {
    const TableConfig& config = job.embeddings.tables[table];
    if (!config.managed_collision) continue;
    const RemapCounts& counts = epoch.remaps[table];
    const auto share = [&](std::int64_t count) {
      return figure(as_percentage(rate_of(count, counts)));
    };
    rows.push_back({{{config.name},
                     {std::string(name_of(config.managed_collision->kind))},
                     share(counts.hits),
                     share(counts.collisions()),
                     share(counts.misses),
                     figure(with_commas(counts.evictions))}});
  }
  if (rows.size() == 1) return;
  page.blank_line();
  page.table(rows);
}

Json epoch_json(const TrainingJob& job, const EpochResult& epoch) {
  const Metrics& evaluation = epoch.evaluation;
  return {{"epoch", epoch.epoch},
          {"train_loss", value_or_null(epoch.train_loss)},
          {"train_auc", value_or_null(epoch.training.auc)},
          {"train_ne", value_or_null(epoch.training.normalized_entropy)},
          {"eval_loss", value_or_null(evaluation.loss)},
          {"eval_auc", value_or_null(evaluation.auc)},
          {"eval_auc_error_bound", evaluation.auc_error_bound},
          {"eval_ne", value_or_null(evaluation.normalized_entropy)},
          {"samples", epoch.samples},
          {"eval_samples", evaluation.samples},
          {"unique_ids_per_rank", epoch.unique_ids_per_rank},
          {"managed_collision", collision_json(job, epoch)},
          {"step_losses", epoch.step_losses}};
}

}  // namespace

Judgement judgement_of(const TrainingJob& job, const TrainingResult& result) {
  if (result.divergence) return Judgement::Fail;
  return unchecked_of(job, result).empty() ? Judgement::Pass : Judgement::Unchecked;
}

void add_training_report(Page& page, const TrainingJob& job, const TrainingSite& site,
                         const TrainingResult& result) {
  const Scenario& scenario = job.scenario;
  page.heading(scenario.path, fmt::format("{} on {}, pipeline {}, seed {}", name_of(job.model.type),
                                          counted(scenario.world_size, "rank"),
                                          name_of(scenario.pipeline), scenario.seed));
  page.line({{fmt::format("backend {}, device {}", site.backend, site.device), Tone::Quiet}});
  page.line({{fmt::format("samples: {} to train on, {} held out, {} a step",
                          with_commas(job.training_samples), with_commas(job.held_out_samples),
                          with_commas(job.global_batch_size))}});
  add_data_summary(page, data_summary_json(job.data));
  if (!result.epochs.empty()) {
    std::vector<TextRow> rows = {title_row({"epoch", "samples", "train loss", "eval loss",
                                            "eval AUC", "eval NE", "unique ids per rank"},
                                           0)};
    for (const EpochResult& epoch : result.epochs) rows.push_back(epoch_row(epoch));
    page.blank_line();
    page.table(rows);
    add_collision_table(page, job, result.epochs.back());
  }
  const std::vector<std::string> warnings = training_warnings(job, result);
  if (!warnings.empty() || result.divergence) page.blank_line();
  for (const std::string& warning : warnings) {
    page.paragraph({"warning: ", Tone::Caution}, {warning}, 0);
  }
  if (result.divergence) {
    page.paragraph({"FAIL ", Tone::Bad}, {divergence_message(*result.divergence)}, 0);
  }
  if (const std::vector<Unchecked> unchecked = unchecked_of(job, result); !unchecked.empty()) {
    add_unchecked(page, unchecked);
    page.blank_line();
    page.line({verdict_word(Judgement::Unchecked), {"it trained without " + kinds_of(unchecked)}});
  }
}

Json training_json(const TrainingJob& job, const TrainingSite& site, const TrainingResult& result) {
  Json json = {{"scenario", job.scenario.path},
               {"world_size", job.scenario.world_size},
               {"seed", job.scenario.seed},
               {"backend", site.backend},
               {"device", site.device},
               {"model", name_of(job.model.type)},
               {"pipeline", name_of(job.scenario.pipeline)},
               {"global_batch_size", job.global_batch_size},
               {"data", data_summary_json(job.data)},
               {"warnings", training_warnings(job, result)},
               {"unchecked", notes_json(unchecked_of(job, result))},
               {"divergence", nullptr},
               {"epochs", Json::array()}};
  if (result.divergence) {
    json["divergence"] = {{"epoch", result.divergence->epoch},
                          {"step", result.divergence->step},
                          {"message", divergence_message(*result.divergence)}};
  }
  for (const EpochResult& epoch : result.epochs) json["epochs"].push_back(epoch_json(job, epoch));
  return json_document(judgement_of(job, result), std::move(json));
}

std::string divergence_message(TrainingPosition position) {
  return fmt::format(
      "training diverged to NaN or infinity at step {}, in epoch {}. Lower "
      "optimizer.learning_rate or model.learning_rate.",
      position.step, position.epoch);
}

std::string training_progress_line(const TrainingJob& job, const TrainingProgress& progress) {
  constexpr std::int64_t kBarWidth = 20;
  const std::int64_t total = (job.trains() ? job.training_samples : 0) + job.held_out_samples;
  const std::int64_t percent = std::min<std::int64_t>(100, 100 * progress.samples / total);
  std::string bar(percent * kBarWidth / 100, '=');
  bar.resize(kBarWidth, '-');
  std::string line = fmt::format("epoch {}  [{}]  {}%", progress.epoch, bar, percent);
  if (progress.train_loss) line += fmt::format("  loss {:.4f}", *progress.train_loss);
  return line;
}

}  // namespace shardsim::sim
