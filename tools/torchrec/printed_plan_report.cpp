#include "tools/torchrec/printed_plan_report.h"

#include <fmt/core.h>

#include "shardsim/core/names.h"
#include "shardsim/core/text.h"
#include "shardsim/report/document.h"
#include "shardsim/report/html/drawing.h"
#include "shardsim/report/html/html_report.h"
#include "shardsim/report/shard_map.h"
#include "shardsim/report/terminal.h"

namespace shardsim::sim {
namespace {

constexpr std::size_t kMostTablesListed = 40;
constexpr std::size_t kMostAlikeShown = 3;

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

struct Measure {
  const char* key;
  const char* title;
};

/// In the order of PrintedLoad.
constexpr std::array<Measure, 5> kMeasures = {{{"hbm_gb", "HBM (GB)"},
                                               {"ddr_gb", "DDR (GB)"},
                                               {"perf_ms", "time (ms)"},
                                               {"input_mb", "input (MB)"},
                                               {"output_mb", "output (MB)"}}};

TextRow spread_row(const std::string& title, const std::map<Rank, double>& by_rank) {
  const auto [least, most] =
      std::ranges::minmax_element(by_rank, {}, [](const auto& own) { return own.second; });
  double mean = 0;
  for (const auto& own : by_rank) mean += own.second / static_cast<double>(by_rank.size());
  const auto number = [](double value) { return figure(fmt::format("{:.1f}", value)); };
  const double excess = mean > 0 ? std::max(most->second / mean - 1, 0.0) : 0;
  return {
      {{title},
       number(least->second),
       figure(std::to_string(least->first)),
       number(mean),
       number(most->second),
       figure(std::to_string(most->first)),
       figure(fmt::format("{:.1f}%", 100 * excess), excess > 0.2 ? Tone::Caution : Tone::Plain)}};
}

void add_loads(Page& page, const targets::PrintedPlan& plan) {
  std::vector<TextRow> rows = {
      title_row({"", "least", "rank", "mean", "most", "rank", "over the mean"}, 1)};
  std::map<Rank, double> by_rank;
  for (std::size_t i = 0; i < kMeasures.size() && !plan.loads.empty(); ++i) {
    for (const auto& [rank, load] : plan.loads) by_rank[rank] = load[i];
    if (std::ranges::any_of(by_rank, [](const auto& own) { return own.second > 0; }))
      rows.push_back(spread_row(kMeasures[i].title, by_rank));
  }
  if (plan.loads.empty() && plan.tables.size() > kMostTablesListed) {
    for (const targets::PrintedTable& table : plan.tables) {
      for (const Tile& tile : table.tiles())
        by_rank[tile.rank] +=
            static_cast<double>(tile.sizes[0]) * static_cast<double>(tile.sizes[1]) / 1e6;
    }
    for (Rank rank = 0; !by_rank.empty() && rank < plan.world_size; ++rank)
      by_rank.try_emplace(rank);
    if (!by_rank.empty()) rows.push_back(spread_row("weights (millions)", by_rank));
  }
  if (rows.size() == 1) return;
  page.heading("By rank", plan.loads.empty() ? ""
                                             : "the planner's estimates for " +
                                                   counted(count_of(plan.loads), "rank"));
  page.table(rows);
}

void add_largest_tables(Page& page, const targets::PrintedPlan& plan) {
  std::map<std::string_view, std::int64_t> by_type;
  std::vector<const targets::PrintedTable*> tables;
  for (const targets::PrintedTable& table : plan.tables) {
    ++by_type[table.sharding_type ? name_of(*table.sharding_type) : "unknown"];
    tables.push_back(&table);
  }
  std::vector<std::string> counts;
  counts.reserve(by_type.size());
  for (const auto& [type, count] : by_type)
    counts.push_back(fmt::format("{} {}", with_commas(count), type));
  page.paragraph({with_commas(count_of(tables)) + " tables: "},
                 {joined(counts, ", ") + ". The largest follow, and --json has all."}, 2);
  std::ranges::stable_sort(tables, std::greater(), [](const targets::PrintedTable* table) {
    const auto size = table->global_size.value_or(std::array<std::int64_t, 2>{});
    return static_cast<double>(size[0]) * static_cast<double>(size[1]);
  });
  std::vector<TextRow> rows = {title_row({"table", "sharding", "kernel", "ranks", "shape"}, 4)};
  for (const targets::PrintedTable* table : std::span(tables).first(kMostAlikeShown + 2)) {
    rows.push_back(printed_row(*table));
    if (table->ranks && rows.back().cells[3].text.size() > 12)
      rows.back().cells[3].text = counted(count_of(*table->ranks), "rank");
  }
  page.table(rows);
}

void add_tables(Page& page, const targets::PrintedPlan& plan) {
  std::vector<TextRow> rows = {title_row({"table", "sharding", "kernel", "ranks", "shape"}, 4)};
  std::vector<TableSummary> mapped;
  for (const targets::PrintedTable& table : plan.tables) {
    rows.push_back(printed_row(table));
    if (!table.sharding_type || !table.global_size || table.shards.empty()) continue;
    mapped.push_back(
        {table.name.qualified(), *table.sharding_type, *table.global_size, table.tiles()});
  }
  page.table(rows);
  if (mapped.empty()) return;
  page.heading("Shards");
  add_shard_map(page, mapped, plan.world_size);
}

/// A few of each kind, and how many more there are.
template <typename Note>
void add_messages(Page& page, const char* title, const std::vector<Note>& notes,
                  std::string Note::*kind, std::size_t most, Tone tone) {
  if (!notes.empty()) page.heading(title);
  std::map<std::string, std::size_t> counts;
  std::int64_t left_count = 0;
  for (const Note& note : notes) {
    if (++counts[note.*kind] > most) {
      ++left_count;
    } else {
      page.paragraph({}, {note.message, tone}, 2);
    }
  }
  if (left_count > 0)
    page.line({{fmt::format("and {} more like these, which --json lists", with_commas(left_count)),
                Tone::Quiet}},
              2);
}

std::vector<std::string> replay_of(const targets::PrintedPlan& plan) {
  if (!plan.local_world_size) return {"plan", path_argument(plan.path)};
  return {"plan", path_argument(plan.path), "--ranks-per-host",
          std::to_string(*plan.local_world_size)};
}

std::int64_t covered_count_of(const targets::PrintedPlan& plan) {
  return std::ranges::count_if(plan.tables, [](const targets::PrintedTable& table) {
    return table.sharding_type && table.global_size && !table.shards.empty() && table.ranks &&
           table.ranks->size() == table.shards.size();
  });
}

/// A text that lists no shards, as the statistics do not, has nothing to pass.
bool has_verdict(const targets::PrintedPlan& plan) {
  return plan.judgement() != Judgement::Pass || covered_count_of(plan) > 0;
}

}  // namespace

std::string describe_printed_verdict(const targets::PrintedPlan& plan) {
  if (!plan.findings.empty()) return plan.findings[0].message;
  if (!plan.gap.empty()) return plan.gap + "; give all that was printed";
  if (covered_count_of(plan) == 0)
    return "the text lists no table's shards, so nothing was checked";
  return fmt::format("the shards of {} of {} are all listed, and have no gap or overlap",
                     covered_count_of(plan), counted(count_of(plan.tables), "table"));
}

void add_printed_plan_report(Page& page, const targets::PrintedPlan& plan) {
  std::string world = "TorchRec's plan for " + counted(plan.world_size, "rank");
  if (plan.local_world_size)
    world += " on " + counted(plan.world_size / *plan.local_world_size, "host");
  page.heading(plan.path, world);
  const bool is_large = plan.tables.size() > kMostTablesListed;
  is_large ? add_largest_tables(page, plan) : add_tables(page, plan);
  add_loads(page, plan);
  add_import_notes(page, "Assumed", plan.assumed);
  add_import_notes(page, "Dropped", plan.dropped);
  add_messages(page, "Warnings", plan.warnings, &Warning::kind, is_large ? 1 : kMostTablesListed,
               Tone::Caution);
  add_messages(page, "Findings", plan.findings, &Finding::check,
               is_large ? kMostAlikeShown : kMostTablesListed, Tone::Bad);
  page.blank_line();
  if (!plan.findings.empty()) {
    return page.line(
        {{"FAIL ", Tone::Bad}, {std::string(checks::name_of_check(checks::Check::ExactCover))}});
  }
  page.line({has_verdict(plan) ? verdict_word(plan.judgement()) : Cell{"PLAN ", Tone::Accent},
             {describe_printed_verdict(plan)}});
}

Json printed_plan_json(const targets::PrintedPlan& plan) {
  const auto note_json = [](const targets::ImportNote& note) -> Json {
    return {{"field", note.field}, {"message", note.message}};
  };
  const auto load_json = [](const auto& own) {
    Json load = {{"rank", own.first}};
    for (std::size_t i = 0; i < kMeasures.size(); ++i) load[kMeasures[i].key] = own.second[i];
    return load;
  };
  std::vector<Unchecked> unchecked;
  if (!plan.gap.empty()) unchecked.push_back({"plan", plan.gap});
  Json members = {{"printed_plan", plan.path},
                  {"world_size", plan.world_size},
                  {"local_world_size", value_or_null(plan.local_world_size)},
                  {"tables", array_of(plan.tables, printed_table_json)},
                  {"loads", array_of(plan.loads, load_json)},
                  {"assumed", array_of(plan.assumed, note_json)},
                  {"dropped", array_of(plan.dropped, note_json)},
                  {"warnings", notes_json(plan.warnings)},
                  {"unchecked", notes_json(unchecked)},
                  {"findings", findings_json(plan.findings, replay_of(plan))}};
  return has_verdict(plan) ? json_document(plan.judgement(), std::move(members))
                           : json_document(true, std::move(members));
}

std::string printed_plan_html(const targets::PrintedPlan& plan, std::string_view program) {
  Page plain(Style{});
  add_printed_plan_report(plain, plan);
  std::vector<std::string> replay = replay_of(plan);
  replay.insert(replay.end(), {"--world", std::to_string(plan.world_size)});
  Json document = printed_plan_json(plan);
  // The page reads these keys from the drawing, in another form.
  for (const char* key : {"tables", "loads"}) document.erase(key);
  document["drawing"] = printed_drawing(plan);
  document["drawing"]["replay"] = shell_command(program, replay);
  return html::page_of(std::move(document), {{"command", "plan"}, {"subject", plan.path}}, plain);
}

}  // namespace shardsim::sim
