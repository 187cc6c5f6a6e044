#include "tools/reshard/reshard_report.h"

#include <fmt/core.h>

#include <vector>

#include "shardsim/core/names.h"
#include "shardsim/core/text.h"
#include "shardsim/report/document.h"

namespace shardsim::sim {
namespace {

std::vector<std::string> reshard_warnings(const ReshardReport& report) {
  std::vector<std::string> warnings;
  for (std::size_t table = 0; table < report.result.tables.size(); ++table) {
    const ReshardedTable& outcome = report.result.tables[table];
    for (std::string& warning : warnings_of(report.table_name(table), outcome.conversion)) {
      warnings.push_back(std::move(warning));
    }
    if (outcome.whole || report.target.world_size > 1 || report.output != ReshardOutput::Native) {
      continue;
    }
    warnings.push_back(
        fmt::format("table {:?} is larger than --whole-gib, so it stays sparse: the file has only "
                    "the rows that were touched, and their numbers",
                    report.table_name(table)));
  }
  warnings.insert(warnings.end(), report.warnings.begin(), report.warnings.end());
  return warnings;
}

std::string outcome_of(const ReshardReport& report) {
  const auto& destination = report.options.destination;
  if (!destination) return "Dry run: nothing was written.";
  const std::string files = counted(count_of(report.result.files), "file");
  if (report.output == ReshardOutput::Native) {
    return fmt::format("Wrote {} and a manifest to {}", files, *destination);
  }
  if (report.output == ReshardOutput::Torch) {
    return fmt::format("Wrote {} and an index to {}, with the tables and {}", files, *destination,
                       counted(report.carried_count, "other key"));
  }
  return fmt::format("Wrote the model's {} to {}{}{}", counted(report.tensor_count, "tensor"),
                     *destination, report.left_out.empty() ? "" : ", and left out ",
                     joined(report.left_out, ", "));
}

}  // namespace

Json reshard_json(const ReshardReport& report) {
  const ReshardResult& result = report.result;
  Json tables = Json::array();
  for (std::size_t table = 0; table < result.tables.size(); ++table) {
    const Conversion& counts = result.tables[table].conversion;
    tables.push_back({{"name", report.table_name(table)},
                      {"sharding_type", name_of(report.plan.tables[table].sharding_type)},
                      {"whole", result.tables[table].whole},
                      {"moved_residents", counts.moved_residents},
                      {"dropped_residents", counts.dropped_residents},
                      {"reset_rows", counts.reset_rows},
                      {"moved_history_ids", counts.moved_history_ids},
                      {"blended_states", counts.blended_states},
                      {"averaged_rows", counts.averaged_rows}});
  }
  Json json = {{"dry_run", !report.options.destination},
               {"saved_world_size", result.saved_world_size},
               {"world_size", report.target.world_size},
               {"step", result.position.step},
               {"sample", result.position.sample},
               {"files", result.files},
               {"tables", std::move(tables)},
               {"warnings", reshard_warnings(report)},
               {"output", "shardsim"}};
  if (report.output == ReshardOutput::Torch) {
    json.update({{"output", "torch"}, {"carried", report.carried_count}});
  } else if (report.output == ReshardOutput::Serving) {
    json.update(
        {{"output", "serving"}, {"tensors", report.tensor_count}, {"left_out", report.left_out}});
  }
  return json_document(true, std::move(json));
}

void add_reshard_report(Page& page, const ReshardReport& report) {
  const ReshardResult& result = report.result;
  // Torch's checkpoints have no step count.
  const std::string step = report.output == ReshardOutput::Native
                               ? fmt::format(", at step {}", result.position.step)
                               : "";
  page.heading("Reshard", fmt::format("from {} to {}{}", counted(result.saved_world_size, "rank"),
                                      report.target.world_size, step));
  std::vector<TextRow> rows{
      title_row({"table", "sharding", "rows", "ids moved", "ids dropped"}, 3)};
  for (std::size_t table = 0; table < result.tables.size(); ++table) {
    const Conversion& counts = result.tables[table].conversion;
    rows.push_back({{{report.table_name(table)},
                     {std::string(name_of(report.plan.tables[table].sharding_type))},
                     {result.tables[table].whole ? "all" : "touched"},
                     figure(with_commas(counts.moved_residents)),
                     figure(with_commas(counts.dropped_residents))}});
  }
  page.table(rows);
  page.blank_line();
  for (const std::string& warning : reshard_warnings(report)) {
    page.paragraph({"warning: ", Tone::Caution}, {warning}, 0);
  }
  page.line({{outcome_of(report)}});
}

}  // namespace shardsim::sim
