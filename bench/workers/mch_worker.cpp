// One MCH shard, for bench/comparison/mch.py.
//
// {"table": {...}} starts afresh. {"ids", "steps", "rows", "evicted"} remaps the ids of a file as
// that many equal training steps, and writes their rows, and the rows with new owners, to files.

#include "requests.h"
#include "shardsim/collision/remapper.h"
#include "shardsim/plan/planner.h"
#include "table_request.h"

namespace shardsim::bench {
namespace {

class MchWorker {
 public:
  Json operator()(const Json& request) {
    if (!request.contains("table")) return remap(request);
    const TableConfig table = table_of(request.at("table"));
    const TablePlan plan = make_plan({.tables = {table}}, {}).tables[0];
    remapper_ = make_remapper(1, table, plan, plan.shards[0]);
    return Json::object();
  }

 private:
  Json remap(const Json& request) {
    const auto ids = read_array<std::int64_t>(request.at("ids"));
    const std::size_t step_count = request.at("steps");
    const std::size_t size = ids.size() / step_count;
    std::vector<std::int64_t> rows(ids.size());
    std::vector<std::vector<std::int64_t>> evicted(step_count);
    const double seconds = seconds_of([&] {
      for (std::size_t step = 0; step < step_count; ++step) {
        const RemapRun run{0, {&ids[step * size], size}, {&rows[step * size], size}};
        evicted[step] = remapper_->remap({}, {&run, 1});
      }
    });
    std::vector<std::int64_t> all;
    for (const auto& of_step : evicted) all.insert(all.end(), of_step.begin(), of_step.end());
    write_array(request.at("rows"), std::span(rows));
    write_array(request.at("evicted"), std::span(all));
    return {{"seconds", seconds}};
  }

  std::unique_ptr<Remapper> remapper_;
};

}  // namespace
}  // namespace shardsim::bench

int main() { return shardsim::bench::serve_requests(shardsim::bench::MchWorker()); }
