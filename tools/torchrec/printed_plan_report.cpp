#include "tools/torchrec/printed_plan_report.h"

#include <fmt/core.h>

#include "shardsim/core/names.h"
#include "shardsim/core/text.h"
#include "shardsim/report/document.h"
#include "shardsim/report/html/drawing.h"
#include "shardsim/report/html/html_report.h"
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

Json printed_table_json(const targets::PrintedTable& table) {
  const auto shard_json = [](const targets::PrintedShard& shard) -> Json {
    return {{"rank", shard.tile.rank},
            {"offsets", shard.tile.offsets},
            {"sizes", shard.tile.sizes},
            {"device", text_or_null(shard.device)}};
  };
  return {{"name", table.name.table},
          {"module", table.name.module},
          {"sharding_type", table.sharding_type ? Json(name_of(*table.sharding_type)) : Json()},
          {"compute_kernel", text_or_null(table.compute_kernel)},
          {"ranks", value_or_null(table.ranks)},
          {"global_size", value_or_null(table.global_size)},
          {"shards", array_of(table.shards, shard_json)}};
}

Json printed_drawing(const targets::PrintedPlan& plan) {
  Json drawing = {{"local_size", plan.local_world_size.value_or(0)}, {"tables", Json::array()}};
  for (const targets::PrintedTable& table : plan.tables) {
    const std::vector<Tile> shards = table.tiles();
    const ShardingType type = table.sharding_type.value_or(ShardingType::RowWise);
    const std::string name = table.name.qualified();
    const bool is_whole = table.ranks && table.ranks->size() <= shards.size();
    Json data = {
        {"name", name},
        {"type", table.sharding_type ? name_of(type) : "unknown"},
        {"kernel", table.compute_kernel},
        {"runs", html::runs_of(shards)},
        {"is_checked", table.sharding_type && table.global_size && is_whole && !shards.empty()}};
    if (table.ranks) data["listed_ranks"] = *table.ranks;
    if (table.global_size) data["size"] = html::exact(*table.global_size);
    // Two modules may each have a table of one name, and only the message tells which is meant.
    for (std::size_t i = 0; i < plan.findings.size(); ++i) {
      if (!plan.findings[i].message.starts_with("table \"" + name + "\": ")) continue;
      drawing["places"][i]["table"] = name;
      // What is missing from the end may just be missing from the text.
      data["flaws"] =
          html::flaws_drawing(shards, type, is_whole ? table.global_size : std::nullopt);
    }
    drawing["tables"].push_back(std::move(data));
  }
  return drawing;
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
    mapped.push_back(
        {table.name.qualified(), *table.sharding_type, *table.global_size, table.tiles()});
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
    return page.line(
        {{"FAIL ", Tone::Bad}, {std::string(checks::name_of_check(checks::Check::ExactCover))}});
  }
  if (covered_count == 0) {
    return page.line(
        {{"PLAN ", Tone::Accent}, {"the text lists no table's shards, so nothing was checked"}});
  }
  page.line({{"PASS ", Tone::Good},
             {fmt::format("the shards of {} of {} are all listed, and have no gap or overlap",
                          covered_count, counted(count_of(plan.tables), "table"))}});
}

Json printed_plan_json(const targets::PrintedPlan& plan) {
  const auto note_json = [](const targets::ImportNote& note) -> Json {
    return {{"field", note.field}, {"message", note.message}};
  };
  return json_document(
      plan.findings.empty(),
      {{"printed_plan", plan.path},
       {"world_size", plan.world_size},
       {"local_world_size", value_or_null(plan.local_world_size)},
       {"tables", array_of(plan.tables, printed_table_json)},
       {"assumed", array_of(plan.assumed, note_json)},
       {"dropped", array_of(plan.dropped, note_json)},
       {"warnings", notes_json(plan.warnings)},
       {"findings", findings_json(plan.findings, {"plan", path_argument(plan.path)})}});
}

std::string printed_plan_html(const targets::PrintedPlan& plan, std::string_view program) {
  Page plain(Style{});
  add_printed_plan_report(plain, plan);
  const std::vector<std::string> replay = {"plan", path_argument(plan.path), "--world",
                                           std::to_string(plan.world_size)};
  Json document = printed_plan_json(plan);
  document.erase("tables");
  document["drawing"] = printed_drawing(plan);
  document["drawing"]["replay"] = shell_command(program, replay);
  return html::page_of(std::move(document), {{"command", "plan"}, {"subject", plan.path}}, plain);
}

}  // namespace shardsim::sim
