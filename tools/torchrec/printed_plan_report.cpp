#include "tools/torchrec/printed_plan_report.h"

#include <fmt/core.h>

#include "shardsim/core/names.h"
#include "shardsim/core/text.h"
#include "shardsim/report/shard_map.h"

namespace shardsim::sim {
namespace {

TextRow printed_row(const targets::PrintedTable& table) {
  const Cell unknown{"unknown", Tone::Caution};
  const auto& size = table.global_size;
  return {{{table.name.qualified()},
           table.sharding_type ? Cell{std::string(name_of(*table.sharding_type))} : unknown,
           table.compute_kernel.empty() ? unknown : Cell{table.compute_kernel},
           table.ranks ? Cell{as_ranges(*table.ranks)} : unknown,
           size ? figure(fmt::format("{} × {}", (*size)[0], (*size)[1]))
                : figure(unknown.text, unknown.tone)}};
}

void add_import_notes(Page& page, const std::string& title,
                      const std::vector<targets::ImportNote>& notes) {
  page.heading(title, notes.empty() ? "nothing" : "");
  for (const targets::ImportNote& note : notes) {
    page.paragraph({note.field + ": ", Tone::Quiet}, {note.message}, 2);
  }
}

}  // namespace

void add_printed_plan_report(Page& page, const targets::PrintedPlan& plan) {
  std::string world = "TorchRec's plan for " + counted(plan.world_size, "rank");
  if (plan.local_world_size)
    world += " on " + counted(plan.world_size / *plan.local_world_size, "host");
  page.heading(plan.path, world);
  std::vector<TextRow> rows = {title_row({"table", "sharding", "kernel", "ranks", "shape"}, 4)};
  std::vector<TableSummary> mapped;
  std::int64_t covered_count = 0;
  for (const targets::PrintedTable& table : plan.tables) {
    rows.push_back(printed_row(table));
    if (!table.sharding_type || !table.global_size || table.shards.empty()) continue;
    mapped.push_back({table.name.qualified(), *table.sharding_type, *table.global_size});
    for (const targets::PrintedShard& shard : table.shards)
      mapped.back().shards.push_back(shard.tile);
    if (table.ranks && table.ranks->size() == table.shards.size()) ++covered_count;
  }
  page.table(rows);
  if (!mapped.empty()) {
    page.heading("Shards");
    add_shard_map(page, mapped, plan.world_size);
  }
  add_import_notes(page, "Assumed", plan.assumed);
  add_import_notes(page, "Dropped", plan.dropped);
  if (!plan.warnings.empty()) page.heading("Warnings");
  for (const Warning& warning : plan.warnings)
    page.paragraph({}, {warning.message, Tone::Caution}, 2);
  if (!plan.findings.empty()) page.heading("Findings");
  for (const Finding& finding : plan.findings) page.paragraph({}, {finding.message, Tone::Bad}, 2);
  page.blank_line();
  if (!plan.findings.empty()) {
    return page.line({{"FAIL ", Tone::Bad}, {"exact-cover"}});
  }
  if (covered_count == 0) {
    return page.line(
        {{"PLAN ", Tone::Accent}, {"the text lists no table's shards, so nothing was checked"}});
  }
  page.line({{"PASS ", Tone::Good},
             {fmt::format("the shards of {} of {} are all listed, and have no gap or overlap",
                          covered_count, counted(count_of(plan.tables), "table"))}});
}

}  // namespace shardsim::sim
