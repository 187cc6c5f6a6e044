#include "shardsim/report/run_report.h"

#include <fmt/core.h>

#include <algorithm>

#include "shardsim/core/text.h"
#include "shardsim/report/check_grid.h"
#include "shardsim/report/data_summary.h"
#include "shardsim/report/shard_map.h"
#include "shardsim/report/verdict_lines.h"

namespace shardsim::sim {
namespace {

constexpr std::int64_t kMostTopicsShown = 8;
constexpr std::int64_t kMostMessagesPerTopic = 3;

// One kind of trouble with one table. It is told for the first world that had it; the others are
// only named.
struct Topic {
  std::string title;
  std::string table;
  const WorldReport* first_world = nullptr;
  std::int64_t step = -1;
  std::vector<std::string> messages;
  std::vector<std::int32_t> other_world_sizes;
};

void add_to_topics(std::vector<Topic>& topics, const WorldReport& world, const Finding& entry) {
  auto topic = std::ranges::find_if(topics, [&](const Topic& known) {
    return known.title == entry.check && known.table == entry.table;
  });
  if (topic == topics.end()) {
    topic = topics.insert(topics.end(), {entry.check, entry.table, &world, entry.step});
  }
  if (topic->first_world == &world) {
    topic->messages.push_back(entry.message);
  } else {
    topic->other_world_sizes.push_back(world.result.world_size);
  }
}

std::string on_ranks(const std::vector<std::int32_t>& world_sizes) {
  const std::string sizes = as_ranges(world_sizes, ", ");
  return "on " + sizes + (sizes == "1" ? " rank" : " ranks");
}

void add_topic(Page& page, const Topic& topic, Tone tone) {
  const RunResult& result = topic.first_world->result;
  std::string where = "  " + on_ranks({result.world_size});
  if (topic.step >= 0) where += fmt::format(", step {}", topic.step);
  if (tone == Tone::Bad && topic.first_world->schedule_count > 1) {
    where += fmt::format(", schedule seed {}", result.schedule_seed);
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
    const WorldReport* world = topics[i].first_world;
    add_topic(page, topics[i], program.empty() ? Tone::Caution : Tone::Bad);
    const bool next_shares_replay = i + 1 < shown && topics[i + 1].first_world == world;
    if (program.empty() || next_shares_replay) continue;
    page.line({{"replay: ", Tone::Quiet}, {shell_command(program, world->replay)}}, 4);
  }
}

void add_shards(Page& page, const RunReport& report) {
  const RunResult& result = world_to_show(report).result;
  if (result.verdict.tables.empty()) return;
  page.heading("Shards " + on_ranks({result.world_size}),
               report.worlds.size() > 1 ? "`plan --world N` shows any other size" : "");
  add_shard_map(page, result.verdict.tables, result.world_size);
}

std::string describe_success(const RunReport& report) {
  std::vector<std::int32_t> sizes;
  std::int64_t compared = 0;
  std::int64_t schedules = 0;
  std::int64_t interleavings = 0;
  for (const WorldReport& world : report.worlds) {
    sizes.push_back(world.result.world_size);
    for (const CheckResult& check : world.result.verdict.checks) compared += check.compared;
    schedules += world.schedule_count;
    interleavings += world.interleaving_count;
  }
  std::string text = fmt::format("{}: {} comparisons{}", on_ranks(sizes), with_commas(compared),
                                 report.metadata_only ? " of metadata only" : "");
  if (schedules > count_of(sizes)) {
    text += fmt::format(", {} schedules ({} distinct)", schedules, interleavings);
  }
  if (sizes.size() == 1 && !report.metadata_only) {
    text += ", digest " + as_digest(report.worlds.front().result.verdict.digest);
  }
  return text;
}

std::string describe_failure(const RunReport& report, const std::vector<Topic>& failures) {
  const Judgement judgement = report.judgement();
  std::vector<std::int32_t> failed;
  for (const WorldReport& world : report.worlds) {
    if (world.judgement() == judgement) failed.push_back(world.result.world_size);
  }
  std::vector<std::string> titles;
  for (const Topic& topic : failures) {
    if (std::ranges::find(titles, topic.title) == titles.end()) titles.push_back(topic.title);
  }
  const std::string where =
      report.worlds.size() == 1
          ? on_ranks(failed)
          : fmt::format("on {} of {} world sizes", failed.size(), report.worlds.size());
  return where + ": " + joined(titles, ", ");
}

/// Each distinct line once, with its world sizes unless all have it.
class LinesByWorld {
 public:
  void add(const std::string& line, std::int32_t world_size) {
    auto known = std::ranges::find(lines_, line, &Line::first);
    if (known == lines_.end()) known = lines_.insert(known, {line, {}});
    known->second.push_back(world_size);
  }

  [[nodiscard]] std::vector<std::string> all(std::size_t world_count) const {
    std::vector<std::string> texts;
    texts.reserve(lines_.size());
    for (const auto& [line, sizes] : lines_) {
      texts.push_back(sizes.size() == world_count ? line : on_ranks(sizes) + ", " + line);
    }
    return texts;
  }

 private:
  using Line = std::pair<std::string, std::vector<std::int32_t>>;

  std::vector<Line> lines_;
};

/// The grid shows a check that only some worlds skipped.
std::vector<std::string> checks_skipped_everywhere(const RunReport& report) {
  std::vector<std::string> names;
  const std::vector<CheckResult>& checks = report.worlds.front().result.verdict.checks;
  for (std::size_t index = 0; index < checks.size(); ++index) {
    const auto skips = [&](const WorldReport& world) {
      return world.result.verdict.checks[index].status == CheckStatus::Skipped;
    };
    if (std::ranges::all_of(report.worlds, skips)) names.push_back(checks[index].name);
  }
  return names;
}

}  // namespace

Judgement WorldReport::judgement() const {
  if (!result.verdict.findings.empty() || !unmet.empty()) return Judgement::Fail;
  return result.ok && result.verdict.unchecked.empty() ? Judgement::Pass : Judgement::Unchecked;
}

Judgement RunReport::judgement() const {
  Judgement worst = Judgement::Pass;
  for (const WorldReport& world : worlds) worst = std::max(worst, world.judgement());
  return worst;
}

std::optional<DataSummary> RunReport::data() const {
  const auto rows_read = [](const WorldReport& world) {
    return world.result.data ? world.result.data->row_count : -1;
  };
  return std::ranges::max_element(worlds, {}, rows_read)->result.data;
}

std::vector<std::string> not_covered_by(const RunReport& report) {
  if (report.judgement() == Judgement::Fail) return report.import_notes;
  LinesByWorld gaps;
  for (const WorldReport& world : report.worlds) {
    for (const Unchecked& gap : world.result.verdict.not_covered) {
      gaps.add(gap.message, world.result.world_size);
    }
  }
  std::vector<std::string> lines = gaps.all(report.worlds.size());
  if (const std::vector<std::string> skipped = checks_skipped_everywhere(report);
      !skipped.empty()) {
    lines.insert(lines.begin(), "skipped checks: " + joined(skipped, ", "));
  }
  lines.insert(lines.end(), report.import_notes.begin(), report.import_notes.end());
  return lines;
}

const WorldReport& world_to_show(const RunReport& report) {
  const Judgement judgement = report.judgement();
  const WorldReport* chosen = &report.worlds.back();
  for (const WorldReport& world : report.worlds) {
    if (judgement != Judgement::Pass && world.judgement() == judgement) return world;
    if (world.result.world_size == report.usual_world_size) chosen = &world;
  }
  return *chosen;
}

std::string describe_implementation(const RunResult& result) {
  if (!result.verdict.target.empty()) {
    return fmt::format("target {}, device {}", result.verdict.target, result.device);
  }
  return fmt::format("backend {}, device {}, SIMD {}{}", result.backend, result.device, result.simd,
                     result.injected.empty() ? "" : ", injected bug " + result.injected);
}

void add_run_report(Page& page, const RunReport& report, std::string_view program) {
  std::vector<Topic> warnings;
  std::vector<Topic> unchecked;
  std::vector<Topic> failures;
  for (const WorldReport& world : report.worlds) {
    for (const Warning& warning : world.result.verdict.warnings) {
      add_to_topics(warnings, world,
                    {.check = warning.kind, .message = warning.message, .table = warning.table});
    }
    for (const Finding& finding : world.result.verdict.findings) {
      add_to_topics(failures, world, finding);
    }
    for (const std::string& reason : world.unmet) {
      add_to_topics(failures, world, {.check = "unmet requirement", .message = reason});
    }
    for (const Unchecked& each : world.result.verdict.unchecked) {
      add_to_topics(unchecked, world,
                    {.check = each.kind, .message = each.message, .table = each.table});
    }
  }

  const RunResult& first = report.worlds.front().result;
  page.heading(report.scenario, fmt::format("seed {}", first.seed));
  page.line({{describe_implementation(first)}});
  if (const std::optional<DataSummary> data = report.data()) add_data_summary(page, *data);
  add_shards(page, report);
  page.heading("Checks", "✓ pass  ✗ fail  - skipped");
  add_check_grid(page, report.worlds);
  add_topics(page, "Warnings", warnings);
  add_topics(page, "Unchecked", unchecked);
  add_topics(page, "Findings", failures, program);
  add_not_covered(page, not_covered_by(report));

  const Judgement judgement = report.judgement();
  std::string verdict =
      judgement == Judgement::Pass
          ? describe_success(report)
          : describe_failure(report, judgement == Judgement::Fail ? failures : unchecked);
  if (!warnings.empty()) verdict += ", " + counted(count_of(warnings), "warning");
  page.blank_line();
  page.line({verdict_word(judgement),
             {verdict},
             {" (" + as_duration(report.seconds) + ")", Tone::Quiet}});
}

}  // namespace shardsim::sim
