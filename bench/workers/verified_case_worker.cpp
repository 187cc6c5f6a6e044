// Verifies scenarios for bench/comparison/verified_case.py. A request names a "scenario" and its
// "overrides". With "record" it runs once, writes that file and describes the case; with "runs" it
// gives the mean seconds of that many, each under a schedule of its own.
#include "requests.h"
#include "shardsim/core/lookup.h"
#include "shardsim/core/names.h"
#include "shardsim/report/record_file.h"
#include "shardsim/scenario/format/format.h"
#include "shardsim/verify/run.h"

namespace shardsim::sim {
namespace {

using bench::Json;

RunResult verified(const Scenario& scenario, const RunOptions& options) {
  RunResult result = run_scenario(scenario, options);
  if (result.ok) return result;
  const std::vector<Finding>& findings = result.verdict.findings;
  throw std::runtime_error(findings.empty() ? "nothing was compared" : findings.front().message);
}

Json table_json(const TableConfig& table, const TableSummary& summary) {
  Json shards = Json::array();
  for (const Tile& tile : summary.shards) {
    shards.push_back({{"rank", tile.rank}, {"offsets", tile.offsets}, {"sizes", tile.sizes}});
  }
  return {{"name", table.name},
          {"num_embeddings", table.num_embeddings},
          {"embedding_dim", table.embedding_dim},
          {"feature_names", features_of(table)},
          {"pooling", name_of(table.pooling)},
          {"weighted", table.weighted},
          {"compute_kernel", name_of(table.compute_kernel)},
          {"sharding_type", name_of(summary.sharding_type)},
          {"shards", shards}};
}

Json record_case(const Scenario& scenario, const std::string& path) {
  Record record;
  const Verdict verdict = verified(scenario, {.record = &record}).verdict;
  AtomicFile file(path);
  write_record(record, file);
  const std::vector<TableConfig>& configs = scenario.embeddings.tables;
  Json tables = Json::array();
  for (std::size_t table = 0; table < configs.size(); ++table) {
    tables.push_back(table_json(configs[table], verdict.tables[table]));
  }
  return {{"digest", verdict.digest},
          {"world_size", scenario.world_size},
          {"local_world_size", world_of(scenario).local_size},
          {"learning_rate", configs.front().optimizer.learning_rate},
          {"tables", tables}};
}

Json time_case(const Scenario& scenario, std::uint64_t run_count) {
  std::uint64_t digest = 0;
  const double seconds = bench::seconds_of([&] {
    for (std::uint64_t seed = 0; seed < run_count; ++seed) {
      digest = verified(scenario, {.schedule_seed = seed}).verdict.digest;
    }
  });
  return {{"digest", digest}, {"seconds", seconds / static_cast<double>(run_count)}};
}

Json answer(const Json& request) {
  const Scenario scenario = load_scenario(request.at("scenario"), request.at("overrides"));
  return request.contains("record") ? record_case(scenario, request.at("record"))
                                    : time_case(scenario, request.at("runs"));
}

}  // namespace
}  // namespace shardsim::sim

int main() { return shardsim::bench::serve_requests(shardsim::sim::answer); }
