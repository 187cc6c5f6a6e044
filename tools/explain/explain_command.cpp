#include <fmt/core.h>
#include <sys/stat.h>

#include <algorithm>
#include <filesystem>

#include "shardsim/core/text.h"
#include "shardsim/readers/data_files.h"
#include "shardsim/readers/line_reader.h"
#include "shardsim/scenario/scenario.h"
#include "tools/cli/console.h"
#include "tools/cli/output_file.h"
#include "tools/explain/dump_set.h"
#include "tools/explain/explain_report.h"
#include "tools/explain/log_reader.h"
#include "tools/explain/plain_data.h"

namespace shardsim::cli {
namespace {

/// Reads each file as what its first bytes say that it is.
class EvidenceFiles {
 public:
  explicit EvidenceFiles(Console& console) : progress_(console) {}

  /// A job that was killed leaves dumps cut short, and folders hold other files too. Those are a
  /// gap in the evidence, and an error only if there is no other.
  void add(const std::string& path, bool is_named) {
    progress_.update([&] { return "reading: " + counted(file_count_, "file"); });
    ++file_count_;
    try {
      sim::LineReader file(path);
      explain::is_dump(file.start()) ? add_dump(path, file) : add_log(path, file);
    } catch (const explain::NamesCode& error) {
      throw InputError(error.what(), "Nothing in it was run. Leave it out, and do not unpickle it.",
                       {escape_controls(path)});
    } catch (const io::FormatError& error) {
      unreadable_.emplace_back(std::string("this cannot be read as a dump: ") + error.what(),
                               "Copy it again, or leave it out.",
                               SourceLocation{escape_controls(path)});
    } catch (const InputError& error) {
      if (is_named) throw;
      static_cast<void>(logs_.end_file());
      unreadable_.push_back(error);
    }
  }

  void add_empty_folder(const std::string& path) {
    evidence_.note_gap("empty-folder",
                       fmt::format("The folder {} is empty.", escape_controls(path)));
  }

  explain::Explanation finish(const Arguments& arguments) {
    if (dumps_.empty() && evidence_.log_count == 0) refuse(arguments.all("PATH")[0]);
    if (!unreadable_.empty()) {
      const InputError& first = unreadable_[0];
      evidence_.note_gap("unreadable", fmt::format("{} could not be read. {}: {}.",
                                                   counted(count_of(unreadable_), "file"),
                                                   first.location().file, first.cause()));
    }
    explain::add_dumps(std::move(dumps_), arguments.text("--rank-after").value_or(""), evidence_);
    logs_.finish();
    if (const auto size = arguments.number("--world", 1, sim::kMaxWorldSize))
      set_world(static_cast<Rank>(*size));
    std::optional<sim::targets::PrintedPlan> plan = printed_plan();
    explain::Explanation explanation = explain::explain(evidence_, std::move(plan));
    if (!unrecognised_log_.empty() && evidence_.log_count == 0) {
      explanation.not_covered.push_back(
          {"log", "No line of " + escape_controls(unrecognised_log_) +
                      " is a known form of timeout or failure, so read its end."});
    }
    return explanation;
  }

 private:
  void add_dump(const std::string& path, sim::LineReader& file) {
    const std::string bytes = file.whole_text(explain::PlainData::kMostBytes);
    io::require_format(bytes.size() <= explain::PlainData::kMostBytes, "it is larger than 256 MiB");
    struct stat status {};
    const bool has_time =
        ::stat(path.c_str(), &status) == 0 && status.st_mtim.tv_sec < std::int64_t{1} << 32U;
    const std::int64_t written_ns =
        has_time ? status.st_mtim.tv_sec * 1'000'000'000 + status.st_mtim.tv_nsec : 0;
    dumps_.push_back(explain::read_dump(bytes, written_ns, evidence_));
    dumps_.back().path = path;
  }

  void add_log(const std::string& path, sim::LineReader& file) {
    sim::targets::PrintedRows rows;
    for (std::string line; file.next(line);) {
      progress_.update([&] { return "reading: " + counted(file.location().line, "line"); });
      logs_.add_line(line);
      rows.add_line(line, file.location().line);
    }
    if (logs_.end_file() || !rows.is_empty()) {
      ++evidence_.log_count;
    } else if (file.location().line > 0) {
      unrecognised_log_ = path;
    }
    if (rows.is_empty()) return;
    // Each rank's own log may have the plan, and they must agree.
    if (plan_rows_.is_empty()) plan_path_ = path;
    plan_rows_.append(std::move(rows));
  }

  [[noreturn]] void refuse(const std::string& path) const {
    if (!unreadable_.empty()) throw InputError(unreadable_[0]);
    throw InputError(
        "there is no flight-recorder dump here, and no line of a timeout or an error",
        "Give the job's standard error, or the files that TORCH_FR_DUMP_TEMP_FILE names.",
        {escape_controls(path)});
  }

  void set_world(Rank size) {
    if (size < evidence_.least_world_size) {
      throw InputError(fmt::format("--world is {}, but the evidence is of at least {} ranks", size,
                                   evidence_.least_world_size),
                       "Give the size of the job that hung, or leave it out.");
    }
    evidence_.least_world_size = size;
    evidence_.is_world_certain = true;
  }

  std::optional<sim::targets::PrintedPlan> printed_plan() try {
    if (plan_rows_.is_empty()) return std::nullopt;
    return make_printed_plan(plan_rows_, plan_path_, {});
  } catch (const InputError& error) {
    evidence_.note_gap(
        "plan",
        fmt::format(
            "The printed plan is not judged, since {}. If two ranks printed these, they disagree.",
            error.cause()));
    return std::nullopt;
  }

  Progress progress_;
  std::int64_t file_count_ = 0;
  explain::Evidence evidence_;
  explain::LogReader logs_{evidence_};
  std::vector<explain::Dump> dumps_;
  sim::targets::PrintedRows plan_rows_;
  std::string plan_path_;
  std::string unrecognised_log_;
  std::vector<InputError> unreadable_;
};

ExitStatus execute_explain(const Arguments& arguments, Console& console) {
  const std::vector<std::string> paths = arguments.all("PATH");
  OutputFile html(arguments, "--html");
  EvidenceFiles files(console);
  const std::set<std::string> named(paths.begin(), paths.end());
  // A job that is killed writes no dumps, and its log can still explain it.
  std::vector<std::string> filled;
  for (const std::string& path : paths) {
    std::error_code unreadable;
    const bool is_empty = std::filesystem::is_directory(path, unreadable) &&
                          std::filesystem::is_empty(path, unreadable);
    is_empty ? files.add_empty_folder(path) : filled.push_back(path);
  }
  for (const sim::DataFile& file : sim::list_data_files(filled))
    files.add(file.path, named.contains(file.path));
  explain::Explanation explanation = files.finish(arguments);
  explanation.subject =
      paths.size() == 1 ? paths[0] : fmt::format("{} and {} more", paths[0], paths.size() - 1);
  if (html) html.write(explain::html_of(explanation, console.program));
  print_result(
      arguments, console, [&] { return explain::json_of(explanation); },
      [&](sim::Page& page) { explain::add_report(page, explanation, console.program); });
  return exit_status_of(explanation.judgement());
}

}  // namespace

Command explain_command() {
  return {
      .name = "explain",
      .summary = "Find the rank and line at fault in a hung job's dumps and logs",
      .flags = {file_flag(FileRole::Data,
                          {"PATH", "",
                           "Flight-recorder dumps, logs, or folders of them; - is standard input",
                           Occurs::AtLeastOnce}),
                {"--world", "N", "The job's size, if its last ranks may have left nothing"},
                {"--rank-after", "TEXT", "In a dump's path, the rank follows this text"},
                html_flag()},
      .examples = {{"Explain the log of a job that timed out", "explain job.log"},
                   {"Add its dumps, and draw who waits for whom",
                    "explain job.log dumps --html hang.html"}},
      .memory_remedy = "Give fewer dumps.",
      .execute = execute_explain};
}

}  // namespace shardsim::cli
