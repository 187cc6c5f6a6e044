#include "shardsim/report/terminal.h"

#include <fmt/core.h>

#include <algorithm>
#include <map>
#include <sstream>

#include "shardsim/core/text.h"
#include "shardsim/report/data_summary.h"
#include "shardsim/report/shard_map.h"

namespace shardsim::sim {
namespace {

constexpr std::int64_t kMostTopicsShown = 8;
constexpr std::int64_t kMostMessagesPerTopic = 3;
// What a row of the check grid needs beside its marks: a name, and the counts or a short reason.
constexpr std::int64_t kWidthBesideMarks = 74;
constexpr std::size_t kLongestColumnTitle = 8;
constexpr std::size_t kMostOutputLines = 8;
constexpr std::size_t kMostOutputColumns = 300;

std::int32_t world_size_of(const Json& run) { return run.at("world_size").get<std::int32_t>(); }

struct GridColumn {
  std::vector<std::int32_t> world_sizes;
  Json statuses;
  std::string title;
};

std::vector<GridColumn> grid_columns(const Json& runs, bool merge_equal) {
  std::vector<GridColumn> columns;
  for (const Json& run : runs) {
    Json statuses =
        array_of(run.at("checks"), [](const Json& check) { return check.at("status"); });
    auto column =
        merge_equal ? std::ranges::find(columns, statuses, &GridColumn::statuses) : columns.end();
    if (column == columns.end()) column = columns.insert(column, {.statuses = std::move(statuses)});
    column->world_sizes.push_back(world_size_of(run));
  }
  for (GridColumn& column : columns) column.title = as_ranges(column.world_sizes);
  return columns;
}

bool has_room_for(const std::vector<GridColumn>& columns, const Page& page) {
  std::int64_t width = kWidthBesideMarks;
  for (const GridColumn& column : columns) width += count_of(column.title) + 2;
  return width <= std::max(page.width(), Style().width);
}

// Replaces each long title by a mark, and returns what the marks stand for.
std::vector<std::pair<std::string, std::string>> shorten_titles(std::vector<GridColumn>& columns) {
  std::vector<std::pair<std::string, std::string>> legend;
  for (GridColumn& column : columns) {
    if (column.title.size() <= kLongestColumnTitle) continue;
    const std::string mark = "[" + std::to_string(legend.size() + 1) + "]";
    legend.emplace_back(mark, as_ranges(column.world_sizes, ", "));
    column.title = mark;
  }
  return legend;
}

Cell status_mark(const Json& status) {
  if (status == "pass") return figure("✓", Tone::Good);
  return status == "fail" ? figure("✗", Tone::Bad) : figure("-", Tone::Quiet);
}

TextRow grid_row(const Json& runs, std::size_t index, const std::vector<GridColumn>& columns) {
  const auto total = [&](const char* count) {
    std::int64_t sum = 0;
    for (const Json& run : runs) sum += run.at("checks").at(index).at(count).get<std::int64_t>();
    return sum;
  };
  const Json& first = runs.front().at("checks").at(index);
  const bool never_ran = std::ranges::all_of(
      columns, [&](const GridColumn& column) { return column.statuses.at(index) == "skipped"; });
  TextRow row{.cells = {{text_or_empty(first.at("name")), never_ran ? Tone::Quiet : Tone::Plain}}};
  for (const GridColumn& column : columns) row.cells.push_back(status_mark(column.statuses[index]));
  if (never_ran) {
    // A world that stopped at a finding says nothing of why the others skipped it.
    const auto whole = std::find_if(runs.begin(), runs.end(),
                                    [](const Json& run) { return run.at("findings").empty(); });
    const Json& check = whole == runs.end() ? first : whole->at("checks").at(index);
    row.notes.push_back({text_or_empty(check.at("reason")), Tone::Quiet});
    return row;
  }
  row.cells.push_back(figure(with_commas(total("compared"))));
  const std::int64_t inconclusive = total("inconclusive");
  if (total("exact") + total("bounded") + inconclusive > 0) {
    row.cells.push_back(figure(with_commas(total("exact"))));
    row.cells.push_back(figure(with_commas(total("bounded"))));
    row.cells.push_back(
        figure(with_commas(inconclusive), inconclusive > 0 ? Tone::Caution : Tone::Plain));
  }
  return row;
}

// A row per check and a column per world size, then what each check compared. Where there are too
// many sizes for that, those with the same outcome share a column.
void add_check_grid(Page& page, const Json& runs) {
  std::vector<GridColumn> columns = grid_columns(runs, false);
  if (!has_room_for(columns, page)) columns = grid_columns(runs, true);
  const auto legend = shorten_titles(columns);

  std::vector<std::string> titles = {"ranks"};
  for (const GridColumn& column : columns) titles.push_back(column.title);
  titles.emplace_back("compared");
  if (!runs.front().contains("output")) {
    titles.insert(titles.end(), {"exact", "bounded", "inconclusive"});
  }
  std::vector<TextRow> rows = {title_row(titles, 0)};
  for (std::size_t index = 0; index < columns.front().statuses.size(); ++index) {
    rows.push_back(grid_row(runs, index, columns));
  }
  page.table(rows);
  for (const auto& [mark, sizes] : legend) {
    page.paragraph({mark + " ", Tone::Quiet}, {sizes + " ranks", Tone::Quiet}, 2);
  }
}

// One kind of trouble with one table. It is told for the first run that had it; the others are only
// named.
struct Topic {
  std::string title;
  std::string table;
  const Json* first_run = nullptr;
  std::int64_t step = -1;
  std::vector<std::string> messages;
  std::vector<std::int32_t> other_world_sizes;
};

// `entry` is a finding or a note. It has a "message", and may have a "table" and a "step".
void add_to_topics(std::vector<Topic>& topics, const Json& run, const std::string& title,
                   const Json& entry) {
  const std::string table = text_or_empty(entry.value("table", Json()));
  auto topic = std::ranges::find_if(
      topics, [&](const Topic& known) { return known.title == title && known.table == table; });
  if (topic == topics.end()) {
    const Json step = entry.value("step", Json());
    topic =
        topics.insert(topic, {title, table, &run, step.is_null() ? -1 : step.get<std::int64_t>()});
  }
  if (topic->first_run == &run) {
    topic->messages.push_back(text_or_empty(entry.at("message")));
  } else {
    topic->other_world_sizes.push_back(world_size_of(run));
  }
}

std::vector<Topic> topics_of_notes(const Json& runs, const char* member) {
  std::vector<Topic> topics;
  for (const Json& run : runs) {
    for (const Json& note : run.at(member))
      add_to_topics(topics, run, text_or_empty(note.at("kind")), note);
  }
  return topics;
}

std::vector<Topic> topics_of_failures(const Json& runs) {
  std::vector<Topic> topics;
  for (const Json& run : runs) {
    for (const Json& finding : run.at("findings")) {
      add_to_topics(topics, run, text_or_empty(finding.at("check")), finding);
    }
    for (const Json& reason : run.at("unmet")) {
      add_to_topics(topics, run, "unmet requirement", {{"message", reason}});
    }
  }
  return topics;
}

void add_topic(Page& page, const Topic& topic, Tone tone) {
  const Json& run = *topic.first_run;
  std::string where = "  " + on_ranks({world_size_of(run)});
  if (topic.step >= 0) where += fmt::format(", step {}", topic.step);
  if (tone == Tone::Bad && run.at("schedules") > 1) {
    where += fmt::format(", schedule seed {}", run.at("schedule_seed").get<std::uint64_t>());
  }
  page.line({{topic.title, tone}, {where}}, 2);
  const std::int64_t shown = std::min(count_of(topic.messages), kMostMessagesPerTopic);
  for (std::int64_t i = 0; i < shown; ++i) page.paragraph({}, {topic.messages[i]}, 4);
  if (shown < count_of(topic.messages)) {
    page.line({{fmt::format("and {} more", count_of(topic.messages) - shown), Tone::Quiet}}, 4);
  }
  if (!topic.other_world_sizes.empty()) {
    page.paragraph({}, {"likewise " + on_ranks(topic.other_world_sizes), Tone::Quiet}, 4);
  }
}

// Without a `program`, the topics are no failures, and need no replay.
void add_topics(Page& page, const std::string& title, const std::vector<Topic>& topics,
                std::string_view program = {}) {
  if (topics.empty()) return;
  const std::int64_t shown = std::min(count_of(topics), kMostTopicsShown);
  page.heading(title, shown == count_of(topics)
                          ? ""
                          : fmt::format("{} of {}; --json lists all", shown, topics.size()));
  for (std::int64_t i = 0; i < shown; ++i) {
    const Json* run = topics[i].first_run;
    add_topic(page, topics[i], program.empty() ? Tone::Caution : Tone::Bad);
    const bool next_shares_replay = i + 1 < shown && topics[i + 1].first_run == run;
    if (program.empty() || next_shares_replay) continue;
    page.line({{"replay: ", Tone::Quiet}, {replay_command(*run, program)}}, 4);
  }
}

// The end of what rank 0 printed, on the world that the verdict is about.
void add_output(Page& page, const RunDocument& document) {
  for (const Json& run : document.json.at("runs")) {
    if (world_size_of(run) != document.shown_world_size) continue;
    std::vector<std::string> lines;
    std::istringstream output(run.value("output", ""));
    for (std::string line; std::getline(output, line);) lines.push_back(line);
    if (lines.empty()) return;
    page.heading("Output of rank 0 " + on_ranks({document.shown_world_size}),
                 "the last lines; --json has every rank's");
    for (const std::string& line :
         std::span(lines).last(std::min(lines.size(), kMostOutputLines))) {
      page.line({{line.substr(0, kMostOutputColumns)}}, 2);
    }
  }
}

std::string describe_success(const Json& runs, bool metadata_only) {
  std::vector<std::int32_t> sizes;
  std::int64_t compared = 0;
  std::int64_t schedules = 0;
  std::int64_t interleavings = 0;
  for (const Json& run : runs) {
    sizes.push_back(world_size_of(run));
    for (const Json& check : run.at("checks")) compared += check.at("compared").get<std::int64_t>();
    schedules += run.at("schedules").get<std::int64_t>();
    interleavings += run.at("distinct_schedules").get<std::int64_t>();
  }
  std::string text = fmt::format("{}: {} comparisons{}", on_ranks(sizes), with_commas(compared),
                                 metadata_only ? " of metadata only" : "");
  if (schedules > count_of(sizes)) {
    text += fmt::format(", {} schedules ({} distinct)", schedules, interleavings);
  }
  if (sizes.size() == 1 && !metadata_only) {
    text += ", digest " + text_or_empty(runs.front().at("digest"));
  }
  return text;
}

std::string describe_failure(const Json& runs, const Json& verdict,
                             const std::vector<Topic>& failures) {
  std::vector<std::int32_t> failed;
  for (const Json& run : runs) {
    if (run.at("verdict") == verdict) failed.push_back(world_size_of(run));
  }
  std::vector<std::string> titles;
  for (const Topic& topic : failures) {
    if (std::ranges::find(titles, topic.title) == titles.end()) titles.push_back(topic.title);
  }
  const std::string where =
      runs.size() == 1 ? on_ranks(failed)
                       : fmt::format("on {} of {} world sizes", failed.size(), runs.size());
  return where + ": " + joined(titles, ", ");
}

void add_verified(Page& page, const Json& runs) {
  std::map<std::string, std::vector<std::int32_t>> sizes_by_line;
  for (const Json& run : runs) {
    for (const Json& line : run.value("verified", Json::array()))
      sizes_by_line[line].push_back(run.at("world_size"));
  }
  if (!sizes_by_line.empty()) page.heading("Verified");
  for (const auto& [line, sizes] : sizes_by_line) {
    const std::string text = sizes.size() == runs.size() ? line : on_ranks(sizes) + ", " + line;
    page.paragraph({"- ", Tone::Quiet}, {text}, 2);
  }
}

void add_cautions(Page& page, const char* heading, const auto& notes) {
  if (!notes.empty()) page.heading(heading);
  for (const auto& each : notes) {
    page.line({{each.kind, Tone::Caution}}, 2);
    page.paragraph({}, {each.message}, 4);
  }
}

}  // namespace

void add_run_report(Page& page, const RunDocument& document, std::string_view program) {
  const Json& json = document.json;
  const Json& runs = json.at("runs");
  const std::vector<Topic> warnings = topics_of_notes(runs, "warnings");
  const std::vector<Topic> unchecked = topics_of_notes(runs, "unchecked");
  const std::vector<Topic> failures = topics_of_failures(runs);

  page.heading(text_or_empty(json.at("scenario")), "seed " + runs.front().at("seed").dump());
  page.line({{describe_implementation(runs.front())}});
  add_data_summary(page, json.at("data"));
  if (!document.shown_tables.empty()) {
    page.heading("Shards " + on_ranks({document.shown_world_size}),
                 runs.size() > 1 ? "`plan --world N` shows any other size" : "");
    add_shard_map(page, document.shown_tables, document.shown_world_size);
  }
  add_output(page, document);
  page.heading("Checks", "✓ pass  ✗ fail  - skipped");
  add_check_grid(page, runs);
  add_topics(page, "Warnings", warnings);
  add_topics(page, "Unchecked", unchecked);
  add_topics(page, "Findings", failures, program);
  add_verified(page, runs);
  add_not_covered(page, json.at("not_covered").get<std::vector<std::string>>());

  const Judgement judgement = document.judgement;
  std::string verdict = judgement == Judgement::Pass
                            ? describe_success(runs, json.at("metadata_only").get<bool>())
                            : describe_failure(runs, json.at("verdict"),
                                               judgement == Judgement::Fail ? failures : unchecked);
  if (!warnings.empty()) verdict += ", " + counted(count_of(warnings), "warning");
  page.blank_line();
  page.line({verdict_word(judgement),
             {verdict},
             {" (" + as_duration(document.seconds) + ")", Tone::Quiet}});
}

Cell verdict_word(Judgement judgement) {
  if (judgement == Judgement::Pass) return {"PASS ", Tone::Good};
  return judgement == Judgement::Fail ? Cell{"FAIL ", Tone::Bad}
                                      : Cell{"UNCHECKED ", Tone::Caution};
}

std::string kinds_of(std::span<const Unchecked> unchecked) {
  std::vector<std::string> kinds;
  for (const Unchecked& each : unchecked) {
    if (std::ranges::count(kinds, each.kind) == 0) kinds.push_back(each.kind);
  }
  return joined(kinds, ", ");
}

void add_warnings(Page& page, std::span<const Warning> warnings) {
  add_cautions(page, "Warnings", warnings);
}

void add_unchecked(Page& page, std::span<const Unchecked> unchecked) {
  add_cautions(page, "Unchecked", unchecked);
}

void add_not_covered(Page& page, std::span<const std::string> lines) {
  if (!lines.empty()) page.heading("Not covered");
  for (const std::string& line : lines) page.paragraph({"- ", Tone::Quiet}, {line}, 2);
}

}  // namespace shardsim::sim
