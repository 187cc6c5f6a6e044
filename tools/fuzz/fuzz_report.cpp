#include "tools/fuzz/fuzz_report.h"

#include <fmt/core.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <iterator>

#include "shardsim/core/text.h"
#include "shardsim/kernels/lookup_kernel.h"
#include "shardsim/os/atomic_file.h"
#include "shardsim/report/data_summary.h"
#include "shardsim/report/html/html_report.h"
#include "shardsim/report/junit.h"
#include "shardsim/report/terminal.h"
#include "shardsim/scenario/format/format.h"
#include "shardsim/verify/unchecked.h"

namespace shardsim::sim {
namespace {

constexpr std::int64_t kMostPairsShown = 12;
constexpr std::int64_t kCommentWidth = 98;

std::string describe_size(const fuzz::CaseSize& size) {
  return fmt::format("{}, {}, {}, {}", counted(size.ranks, "rank"), counted(size.tables, "table"),
                     counted(size.steps, "step"), counted(size.ids, "id"));
}

/// A remark says that the shrinking was cut short.
std::vector<std::string> needs_of(const fuzz::Failure& failure) {
  return failure.shrink_runs > 0 && failure.remark.empty() ? fuzz::needs_of(failure.size)
                                                           : std::vector<std::string>();
}

std::string describe_devices(const FuzzReport& report) {
  const std::int64_t emulated = report.result.emulated_count;
  if (report.device != ComputeDevice::Cpu || emulated == 0) return name_of_device(report.device);
  return fmt::format("cpu (cuda-emu for {})", counted(emulated, "case"));
}

std::string describe_campaign(const FuzzReport& report) {
  return (report.target.empty()
              ? fmt::format("backend sim, device {}, SIMD {}", describe_devices(report),
                            cpu_simd_target())
              : fmt::format("target {}, device {}", report.target, report.target_device)) +
         (report.injected.empty() ? "" : ", injected bug " + report.injected);
}

std::vector<std::string> replay_of_failure(const FuzzReport& report, const fuzz::Failure& failure,
                                           const std::string& path) {
  std::vector<std::string> words = {"run", path_argument(path)};
  if (!report.injected.empty()) words.insert(words.end(), {"--inject", report.injected});
  words.insert(words.end(), report.target_words.begin(), report.target_words.end());
  if (const ComputeDevice device = failure.smallest.device; device != ComputeDevice::Cpu) {
    words.insert(words.end(), {"--device", name_of_device(device)});
  }
  const std::uint64_t seed = failure.smallest.schedule_seed;
  // One schedule alone cannot show that two disagree.
  if (failure.check == fuzz::kDeterminism) {
    words.insert(words.end(), {"--schedules", std::to_string(seed + 2)});
  } else if (seed != 0) {
    words.insert(words.end(), {"--schedule-seed", std::to_string(seed)});
  }
  return words;
}

std::string file_text(const fuzz::Failure& failure, const std::string& command) {
  std::string text;
  for (const std::string& line : wrapped(failure.check + ": " + failure.message, kCommentWidth)) {
    text += "# " + line + "\n";
  }
  return text + "#\n# " + command + "\n\n" + to_toml(failure.smallest.scenario);
}

bool holds_text(const std::string& path, const std::string& text) {
  std::error_code error;
  if (std::filesystem::file_size(path, error) != text.size()) return false;
  std::ifstream file(path, std::ios::binary);
  return std::equal(text.begin(), text.end(), std::istreambuf_iterator<char>(file), {});
}

bool is_taken(const std::string& path, const std::string& text) {
  std::error_code absent;
  return std::filesystem::exists(std::filesystem::symlink_status(path, absent)) &&
         !holds_text(path, text);
}

void write_unless_there(const std::string& path, const std::string& text) {
  if (holds_text(path, text)) return;
  AtomicFile file(path);
  file.write(text);
  file.commit();
}

SavedFailure save_failure(const FuzzReport& report, const fuzz::Failure& failure,
                          const std::filesystem::path& folder, std::string_view program) {
  for (std::int64_t copy = 1;; ++copy) {
    const std::string stem =
        folder / fmt::format("{}-seed{}-case{}{}", failure.check, report.seed, failure.case_number,
                             copy == 1 ? "" : fmt::format("-{}", copy));
    SavedFailure saved{stem + ".toml", replay_of_failure(report, failure, stem + ".toml")};
    const std::string text = file_text(failure, shell_command(program, saved.replay));
    // The target chooses the suffix, so the name differs from the scenario's in more than that.
    if (!failure.script.empty()) saved.script_path = stem + "-repro" + failure.script_suffix;
    if (is_taken(saved.path, text) || is_taken(saved.script_path, failure.script)) continue;
    write_unless_there(saved.path, text);
    if (!saved.script_path.empty()) write_unless_there(saved.script_path, failure.script);
    return saved;
  }
}

TextRow coverage_row(std::string title, std::int64_t reached, std::int64_t possible,
                     const std::vector<std::string>& missed) {
  TextRow row{{{std::move(title)},
               figure(with_commas(reached), reached == possible ? Tone::Good : Tone::Caution),
               {"of"},
               figure(with_commas(possible))}};
  for (std::size_t i = 0; i < missed.size(); ++i) {
    row.notes.push_back({(i == 0 ? "never: " : "") + missed[i], Tone::Quiet});
  }
  return row;
}

TextRow tally_row(std::string title, const std::vector<fuzz::Tally>& tallies) {
  std::vector<std::string> missed;
  for (const fuzz::Tally& tally : tallies) {
    if (tally.cases == 0) missed.push_back(tally.name);
  }
  return coverage_row(std::move(title), count_of(tallies) - count_of(missed), count_of(tallies),
                      missed);
}

void add_coverage(Page& page, const fuzz::CoverageSummary& coverage) {
  std::vector<std::string> missed;
  for (const auto& pair : coverage.missed_pairs) {
    if (count_of(missed) < kMostPairsShown) missed.push_back(joined(pair, " with "));
  }
  if (missed.size() < coverage.missed_pairs.size()) {
    missed.push_back(fmt::format("and {} more", coverage.missed_pairs.size() - missed.size()));
  }
  page.heading("Reached", "of what the generator can draw, which is not all that the code can do");
  page.table({tally_row("features", coverage.features),
              coverage_row("pairs of features", coverage.reached_pair_count,
                           coverage.possible_pair_count(), missed),
              tally_row("edge conditions", coverage.edges), tally_row("checks", coverage.checks)});
}

void add_skipped(Page& page, const fuzz::CampaignResult& result) {
  if (result.skipped.empty()) return;
  page.heading("Skipped", "these cases prove nothing");
  for (const auto& [reason, count] : result.skipped) {
    page.paragraph({counted(count, "case") + ": ", Tone::Quiet}, {reason}, 2);
  }
}

void add_failure(Page& page, const fuzz::Failure& failure, const SavedFailure& saved,
                 std::string_view program) {
  const std::int64_t others = failure.case_count - 1;
  page.line({{failure.check, Tone::Bad},
             {fmt::format("  case {}", failure.case_number)},
             {others == 0 ? "" : " and " + counted(others, "other")}},
            2);
  page.paragraph({}, {failure.message}, 4);
  if (!failure.remark.empty()) page.paragraph({}, {failure.remark, Tone::Caution}, 4);
  if (failure.shrink_runs > 0) {
    page.paragraph({"shrunk: ", Tone::Quiet},
                   {describe_size(failure.size) + " from " + describe_size(failure.original_size)},
                   4);
  }
  if (const std::vector<std::string> needs = needs_of(failure); !needs.empty()) {
    page.paragraph({"needs ", Tone::Quiet}, {joined(needs, ", and ")}, 4);
  }
  page.line({{"replay: ", Tone::Quiet}, {shell_command(program, saved.replay)}}, 4);
  if (!saved.script_path.empty()) page.line({{"script: ", Tone::Quiet}, {saved.script_path}}, 4);
}

void add_fuzz_verdict(Page& page, const FuzzReport& report) {
  const fuzz::CampaignResult& result = report.result;
  std::vector<std::string> checks;
  std::int64_t failed = 0;
  for (const fuzz::Failure& failure : result.failures) {
    if (std::ranges::count(checks, failure.check) == 0) checks.push_back(failure.check);
    failed += failure.case_count;
  }
  const std::string cases = counted(result.case_count - result.skipped_count(), "case");
  const std::string others = report.target.empty()
                                 ? with_commas(result.rerun_count) + " of them repeated"
                                 : with_commas(result.skipped_count()) + " more skipped";
  Cell word = verdict_word(report.judgement());
  if (result.was_interrupted) word = {"INTERRUPTED ", Tone::Caution};
  page.blank_line();
  page.line({word,
             {failed == 0
                  ? cases + ", " + others
                  : fmt::format("{} of {}: {}", with_commas(failed), cases, joined(checks, ", "))},
             {fmt::format(" ({}, {})", as_duration(result.seconds),
                          counted(report.worker_count, "worker")),
              Tone::Quiet}});
}

Json tallies_json(const std::vector<fuzz::Tally>& tallies) {
  Json json = Json::object();
  for (const fuzz::Tally& tally : tallies) json[tally.name] = tally.cases;
  return json;
}

Json coverage_json(const fuzz::CoverageSummary& coverage) {
  return {{"features", tallies_json(coverage.features)},
          {"pairs",
           {{"possible", coverage.possible_pair_count()},
            {"reached", coverage.reached_pair_count},
            {"missed", array_of(coverage.missed_pairs,
                                [](const auto& pair) {
                                  return Json::array({pair[0], pair[1]});
                                })}}},
          {"edges", tallies_json(coverage.edges)},
          {"checks", tallies_json(coverage.checks)}};
}

Json failure_json(const fuzz::Failure& failure, const SavedFailure& saved) {
  return {{"check", failure.check},
          {"kind", text_or_null(failure.kind)},
          {"scenario", saved.path},
          {"script", text_or_null(saved.script_path)},
          {"message", failure.message},
          {"replay", shell_command("shardsim", saved.replay)},
          {"case", failure.case_number},
          {"failed_cases", failure.case_count},
          {"ranks", failure.size.ranks},
          {"tables", failure.size.tables},
          {"steps", failure.size.steps},
          {"ids", failure.size.ids},
          {"needs", needs_of(failure)},
          {"shrink_runs", failure.shrink_runs},
          {"remark", text_or_null(failure.remark)}};
}

}  // namespace

std::vector<Unchecked> FuzzReport::unchecked() const {
  std::vector<Unchecked> all = result.unchecked;
  if (!result.failures.empty() || result.was_interrupted) return all;
  if (result.skipped_count() == result.case_count) {
    all.push_back({"unsupported", "the target ran none of the cases"});
  }
  if (!injected.empty() && !result.has_run_fault) all.push_back(unreached_fault(injected));
  return all;
}

Judgement FuzzReport::judgement() const {
  if (!result.failures.empty()) return Judgement::Fail;
  return result.was_interrupted || !unchecked().empty() ? Judgement::Unchecked : Judgement::Pass;
}

void save_failures(FuzzReport& report, const std::string& folder, std::string_view program) {
  for (const fuzz::Failure& failure : report.result.failures) {
    std::error_code reported_on_writing;
    std::filesystem::create_directories(folder, reported_on_writing);
    report.saved.push_back(save_failure(report, failure, folder, program));
  }
}

void add_fuzz_report(Page& page, const FuzzReport& report, std::string_view program) {
  page.heading(report.around.empty() ? "Fuzzing" : "Fuzzing around " + report.around,
               fmt::format("seed {}", report.seed));
  page.line({{describe_campaign(report)}});
  if (report.data) add_data_summary(page, data_summary_json(*report.data));
  add_coverage(page, report.result.coverage);
  add_skipped(page, report.result);
  if (!report.saved.empty()) page.heading("Failures", "the first of each check");
  for (std::size_t i = 0; i < report.saved.size(); ++i) {
    add_failure(page, report.result.failures[i], report.saved[i], program);
  }
  add_warnings(page, report.result.warnings);
  add_unchecked(page, report.unchecked());
  add_not_covered(page, report.not_covered);
  add_fuzz_verdict(page, report);
}

Json fuzz_json(const FuzzReport& report) {
  const fuzz::CampaignResult& result = report.result;
  Json failures = Json::array();
  for (std::size_t i = 0; i < result.failures.size(); ++i) {
    failures.push_back(failure_json(result.failures[i], report.saved[i]));
  }
  return json_document(report.judgement(),
                       {{"seed", report.seed},
                        {"injected", text_or_null(report.injected)},
                        {"target", text_or_null(report.target)},
                        {"cases", result.case_count - result.skipped_count()},
                        {"skipped_cases", result.skipped_count()},
                        {"skipped", result.skipped},
                        {"repeated_cases", result.rerun_count},
                        {"emulated_cases", result.emulated_count},
                        {"seconds", result.seconds},
                        {"interrupted", result.was_interrupted},
                        {"unchecked", notes_json(report.unchecked())},
                        {"not_covered", report.not_covered},
                        {"warnings", notes_json(result.warnings)},
                        {"data", report.data ? data_summary_json(*report.data) : Json()},
                        {"coverage", coverage_json(result.coverage)},
                        {"failures", std::move(failures)}});
}

std::string fuzz_junit(const FuzzReport& report, std::string_view program) {
  const fuzz::CampaignResult& result = report.result;
  JunitSuite suite{"fuzz", result.seconds, {}, report.not_covered};
  for (const fuzz::Tally& check : result.coverage.checks) {
    suite.tests.push_back({check.name,
                           check.cases > 0 ? CheckStatus::Pass : CheckStatus::Skipped,
                           {"no case gave it anything to compare"}});
  }
  suite.tests.push_back({std::string(fuzz::kCrash)});
  suite.tests.push_back({std::string(fuzz::kHang)});
  suite.tests.push_back({std::string(fuzz::kDeterminism),
                         result.rerun_count > 0 ? CheckStatus::Pass : CheckStatus::Skipped,
                         {"no case was repeated"}});
  for (std::size_t i = 0; i < result.failures.size(); ++i) {
    const fuzz::Failure& failure = result.failures[i];
    auto test = std::ranges::find(suite.tests, failure.check, &JunitTest::name);
    if (test == suite.tests.end() || !failure.kind.empty())
      test = suite.tests.emplace(suite.tests.end());
    *test = {failure.check + (failure.kind.empty() ? "" : ": " + failure.kind),
             CheckStatus::Fail,
             {failure.message, "replay: " + shell_command(program, report.saved[i].replay)}};
  }
  add_unchecked_test(notes_json(report.unchecked()), suite.tests);
  if (result.was_interrupted) {
    suite.tests.push_back({"completion", CheckStatus::Fail, {"the campaign was interrupted"}});
  }
  return junit_document({suite});
}

std::string fuzz_html(const FuzzReport& report, std::vector<Json> runs, std::string_view program) {
  Page plain(Style{});
  add_fuzz_report(plain, report, program);
  Json document = fuzz_json(report);
  for (std::size_t i = 0; i < report.saved.size(); ++i) {
    const fuzz::Failure& failure = report.result.failures[i];
    const fuzz::CaseSize& size = failure.original_size;
    document["failures"][i].update({{"replay", shell_command(program, report.saved[i].replay)},
                                    {"original", {size.ranks, size.tables, size.steps, size.ids}},
                                    {"toml", to_toml(failure.smallest.scenario)},
                                    {"run", std::move(runs.at(i))}});
  }
  return html::page_of(std::move(document),
                       {{"command", "fuzz"},
                        {"subject", report.around},
                        {"seed", std::to_string(report.seed)},
                        {"implementation", describe_campaign(report)}},
                       plain);
}

}  // namespace shardsim::sim
