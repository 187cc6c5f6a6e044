#include "shardsim/backend/backend.h"

#include "shardsim/backend/mpi_job.h"

namespace shardsim::sim {
namespace {

class Simulator final : public Backend {
 public:
  RuntimeReport run(const Launch& launch, const RankProgram& program) override {
    SimulationOptions options = launch.ranks;
    options.gpu = open_gpu(launch.device, options.schedule_seed);
    return simulate(options, program);
  }

  std::string name() const override { return "sim"; }
  Range local_ranks(std::int32_t world_size) const override { return {0, world_size}; }
  bool has_failed() const override { return false; }
  std::vector<std::int64_t> sum_over_job(const std::vector<std::int64_t>& values) override {
    return values;
  }
};

}  // namespace

Backend& simulator() {
  static Simulator stateless;
  return stateless;
}

Backend& backend_of(MpiJob* job) { return job != nullptr ? *job : simulator(); }

void throw_any_failure(const RuntimeReport& report) {
  if (!report.failure) return;
  if (report.failure->error) std::rethrow_exception(report.failure->error);
  throw InvariantError(report.failure->message);
}

}  // namespace shardsim::sim
