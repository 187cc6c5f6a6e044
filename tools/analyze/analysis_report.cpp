#include "tools/analyze/analysis_report.h"

#include <fmt/core.h>

#include <algorithm>
#include <functional>
#include <numeric>

#include "shardsim/core/names.h"
#include "shardsim/core/text.h"
#include "shardsim/os/json_values.h"
#include "shardsim/plan/arithmetic.h"
#include "shardsim/report/data_summary.h"
#include "shardsim/report/document.h"
#include "shardsim/report/terminal.h"
#include "shardsim/scenario/batches/data_file.h"
#include "shardsim/verify/unchecked.h"

namespace shardsim::sim {
namespace {

double mean_bag_length(const analysis::FeatureProfile& feature, const analysis::Profile& profile) {
  return static_cast<double>(feature.id_count) / static_cast<double>(profile.sample_count);
}

/// The shares of a feature's lookups that go to its commonest id, and to its commonest hundredth.
struct IdSkew {
  double top_id = 0;
  double top_percent = 0;
};

std::optional<IdSkew> id_skew_of(const analysis::FeatureProfile& feature) {
  if (feature.frequencies.empty()) return std::nullopt;
  std::vector<std::int64_t> counts(feature.frequencies.size());
  std::ranges::transform(feature.frequencies, counts.begin(), &analysis::IdCount::count);
  const auto end = counts.begin() + divide_rounding_up(count_of(counts), 100);
  std::partial_sort(counts.begin(), end, counts.end(), std::greater());
  const auto total = static_cast<double>(feature.id_count);
  return IdSkew{static_cast<double>(counts.front()) / total,
                static_cast<double>(std::accumulate(counts.begin(), end, std::int64_t{0})) / total};
}

Cell lookup_share_cell(double share) {
  return figure(share > 0 ? fmt::format("{:.1f}%", 100 * share) : "-");
}

void add_feature_profiles(Page& page, const analysis::Profile& profile) {
  std::vector<TextRow> rows = {title_row(
      {"feature", "ids", "mean bag", "longest", "distinct", "commonest id", "commonest 1%"}, 1)};
  for (const analysis::FeatureProfile& feature : profile.features) {
    const std::optional<IdSkew> skew = id_skew_of(feature);
    rows.push_back({{{feature.name},
                     figure(with_commas(feature.id_count)),
                     figure(fmt::format("{:.2f}", mean_bag_length(feature, profile))),
                     figure(with_commas(feature.longest_bag)),
                     figure(skew ? with_commas(count_of(feature.frequencies)) : "-"),
                     lookup_share_cell(skew ? skew->top_id : 0),
                     lookup_share_cell(skew ? skew->top_percent : 0)}});
  }
  page.blank_line();
  page.table(rows);
}

void add_metric_profiles(Page& page, const analysis::Profile& profile) {
  if (profile.metrics.empty()) return;
  std::vector<TextRow> rows = {
      title_row({"metric", "distinct", "least", "median", "99%", "most"}, 1)};
  for (const analysis::MetricProfile& metric : profile.metrics) {
    rows.push_back({{{analysis::name_of_metric(metric.metric)}}});
    for (const std::int64_t value :
         {metric.distinct_count, metric.least, metric.median, metric.percentile_99, metric.most}) {
      rows.back().cells.push_back(figure(with_commas(value)));
    }
  }
  page.blank_line();
  page.table(rows);
}

std::string planned_type(const analysis::MeasuredPlan& measured, std::size_t table) {
  return std::string(name_of(measured.plan.tables[table].sharding_type));
}

void add_advised_plan(Page& page, const AdvisedPlan& plan, std::string_view program) {
  const analysis::PlanAdvice& advice = plan.advice;
  page.heading("Plan", counted(advice.after.plan.world.size, "rank"));
  std::vector<TextRow> rows = {
      title_row({"table", "unmeasured", "busiest shard", "measured", "busiest shard"}, 1)};
  for (const std::size_t table : advice.measured_tables) {
    rows.push_back({{{advice.config.tables[table].name},
                     figure(planned_type(advice.before, table)),
                     lookup_share_cell(advice.before.busiest_shares[table]),
                     figure(planned_type(advice.after, table)),
                     lookup_share_cell(advice.after.busiest_shares[table])}});
  }
  page.table(rows);
  page.paragraph(
      {},
      {fmt::format("On this data a step of the embeddings is estimated at {} under the unmeasured "
                   "plan, and at {} under the measured one. To see that plan:",
                   as_duration(advice.before.step_milliseconds / 1000),
                   as_duration(advice.after.step_milliseconds / 1000))},
      2);
  page.line({{shell_command(program, plan.command), Tone::Accent}}, 2);
}

Json feature_profiles_json(const analysis::Profile& profile) {
  Json features = Json::array();
  for (const analysis::FeatureProfile& feature : profile.features) {
    const std::optional<IdSkew> skew = id_skew_of(feature);
    features.push_back({{"name", feature.name},
                        {"ids", feature.id_count},
                        {"mean_bag_length", mean_bag_length(feature, profile)},
                        {"longest_bag", feature.longest_bag},
                        {"distinct_ids", skew ? Json(feature.frequencies.size()) : Json()},
                        {"top_id_share", skew ? Json(skew->top_id) : Json()},
                        {"top_percent_share", skew ? Json(skew->top_percent) : Json()}});
  }
  return features;
}

Json metric_profiles_json(const analysis::Profile& profile) {
  Json metrics = Json::object();
  for (const analysis::MetricProfile& metric : profile.metrics) {
    metrics[analysis::name_of_metric(metric.metric)] = {{"distinct", metric.distinct_count},
                                                        {"min", metric.least},
                                                        {"median", metric.median},
                                                        {"p99", metric.percentile_99},
                                                        {"max", metric.most}};
  }
  return metrics;
}

Json measured_plan_json(const analysis::PlanAdvice& advice,
                        const analysis::MeasuredPlan& measured) {
  Json tables = Json::array();
  for (const std::size_t table : advice.measured_tables) {
    const double share = measured.busiest_shares[table];
    tables.push_back({{"name", advice.config.tables[table].name},
                      {"sharding_type", planned_type(measured, table)},
                      {"busiest_shard_share", share > 0 ? Json(share) : Json()}});
  }
  return {{"step_milliseconds", measured.step_milliseconds}, {"tables", std::move(tables)}};
}

std::vector<Unchecked> unchecked_in(const AnalysisVerdict& verdict) {
  if (verdict.judgement() != Judgement::Unchecked) return {};
  return {unreached_fault(verdict.idle_bug)};
}

}  // namespace

void add_analysis_report(Page& page, const AnalysisReport& report, std::string_view program) {
  const std::string samples = counted(report.profile.sample_count, "sample") + ", one per " +
                              (report.group_by.empty() ? "row" : report.group_by);
  page.heading(name_of_data(report.files),
               report.backend.empty()
                   ? samples
                   : fmt::format("{}; {} on {}", samples, counted(report.world_size, "rank"),
                                 report.backend));
  if (report.data) add_data_summary(page, data_summary_json(*report.data));
  if (report.mode != "worker") {
    add_feature_profiles(page, report.profile);
    add_metric_profiles(page, report.profile);
  }
  if (report.plan) add_advised_plan(page, *report.plan, program);
  page.blank_line();
  for (const std::string& warning : report.warnings) {
    page.paragraph({"warning  ", Tone::Caution}, {warning}, 0);
  }
  const std::string written =
      report.mode == "worker"
          ? fmt::format(
                "the part of worker {} of {}, {} [{}, {}), in {}. Once all the workers "
                "are done, run this command with --merge in place of --worker-id.",
                report.worker.id, report.worker.count,
                report.is_share_of_files ? "files" : "samples", report.share.begin,
                report.share.end, report.directory)
          : joined(report.metrics, ", ") + " in " + report.directory;
  page.paragraph({"wrote ", Tone::Good}, {written}, 0);
}

Json analysis_json(const AnalysisReport& report) {
  const bool is_worker = report.mode == "worker";
  const bool has_ranks = !report.backend.empty();
  Json json = {{"file", report.files.front()},
               {"files", report.files},
               {"data", report.data ? data_summary_json(*report.data) : Json()},
               {"out", report.directory},
               {"mode", report.mode},
               {"backend", text_or_null(report.backend)},
               {"world_size", has_ranks ? Json(report.world_size) : Json()},
               {"samples", report.profile.sample_count},
               {"group_by", text_or_null(report.group_by)},
               {"metrics", report.metrics},
               {"worker", nullptr},
               {"features", is_worker ? Json() : feature_profiles_json(report.profile)},
               {"values", is_worker ? Json() : metric_profiles_json(report.profile)},
               {"plan", nullptr},
               {"warnings", report.warnings}};
  if (is_worker) {
    json["worker"] = {{"worker_id", report.worker.id}, {"num_workers", report.worker.count},
                      {"first_sample", nullptr},       {"end_sample", nullptr},
                      {"first_file", nullptr},         {"end_file", nullptr}};
    json["worker"][report.is_share_of_files ? "first_file" : "first_sample"] = report.share.begin;
    json["worker"][report.is_share_of_files ? "end_file" : "end_sample"] = report.share.end;
  }
  if (const auto& plan = report.plan) {
    json["plan"] = {{"set", plan->overrides},
                    {"unmeasured", measured_plan_json(plan->advice, plan->advice.before)},
                    {"measured", measured_plan_json(plan->advice, plan->advice.after)}};
  }
  return json_document(true, std::move(json));
}

void add_analysis_verdict(Page& page, const AnalysisVerdict& verdict) {
  for (const Finding& finding : verdict.findings) {
    page.paragraph({finding.check + "  ", Tone::Bad}, {finding.message}, 0);
  }
  add_unchecked(page, unchecked_in(verdict));
  page.line({verdict_word(verdict.judgement()),
             {fmt::format("{} in {} comparisons, in the simulator",
                          counted(count_of(verdict.findings), "finding"),
                          with_commas(verdict.compared))}});
}

Json analysis_verdict_json(const AnalysisVerdict& verdict) {
  Json findings = Json::array();
  for (const Finding& finding : verdict.findings) {
    findings.push_back(
        {{"check", finding.check}, {"message", finding.message}, {"ranks", finding.ranks}});
  }
  return json_document(verdict.judgement(), {{"unchecked", notes_json(unchecked_in(verdict))},
                                             {"backend", "sim"},
                                             {"compared", verdict.compared},
                                             {"findings", std::move(findings)}});
}

}  // namespace shardsim::sim
