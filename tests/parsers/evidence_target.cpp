// The input is the files of a job, each a log or the dump of the rank that is its position.
#include <algorithm>

#include "shardsim/core/text.h"
#include "shardsim/os/format_error.h"
#include "tests/parsers/target.h"
#include "tools/explain/dump_set.h"
#include "tools/explain/explain_report.h"
#include "tools/explain/log_reader.h"

namespace shardsim::test::parsers {

bool run_evidence(std::string_view input) try {
  explain::Evidence evidence;
  explain::LogReader logs(evidence);
  std::vector<explain::Dump> dumps;
  std::vector<std::string> paths;
  for (const std::string& file : parts_of(input)) {
    paths.push_back("trace_" + std::to_string(paths.size()));
    if (explain::is_dump(file)) {
      dumps.push_back(explain::read_dump(file, 0, evidence));
      dumps.back().path = paths.back();
      continue;
    }
    for (const std::string& line : split(file, "\n")) logs.add_line(line);
    evidence.log_count += logs.end_file() ? 1 : 0;
  }
  if (!accepts(paths, [&] { explain::add_dumps(std::move(dumps), "", evidence); })) return false;
  logs.finish();

  const explain::Explanation explanation = explain::explain(evidence, {});
  if (explanation.judgement() == sim::Judgement::Pass) {
    require(count_of(explanation.heard) == explanation.world_size && explanation.waits.empty(),
            "a job is cleared only if every rank was heard, and none waits");
  }
  for (const explain::Cause& cause : explanation.causes) {
    for (const Rank rank : cause.finding.ranks) {
      require(Range{0, explanation.world_size}.contains(rank), "a rank at fault is in the world");
    }
  }
  sim::Page page({});
  explain::add_report(page, explanation, "shardsim");
  for (const std::string& line : split(page.text(), "\n")) {
    require(escape_controls(line) == line, "the report has no control characters");
  }
  return true;
} catch (const io::FormatError&) {
  return false;
}

}  // namespace shardsim::test::parsers
