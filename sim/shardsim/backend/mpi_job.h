#pragma once

#include <cstdint>
#include <exception>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "shardsim/backend/backend.h"
#include "shardsim/comm/mpi_session.h"

namespace shardsim {
class NcclSession;
}

namespace shardsim::sim {

/// This process as one of a job's. A world smaller than the job runs on its first processes, while
/// the rest wait. On every rank, bad input is still an InputError.
class MpiJob final : public Backend {
 public:
  explicit MpiJob(const MpiOptions& options);
  /// Requires that the first process has reported any failure that it met.
  ~MpiJob() override;

  /// Collective. From now on NCCL moves the payloads of `run`, which must be on a GPU.
  void use_nccl(ComputeDevice device);
  [[nodiscard]] std::int32_t size() const { return session_->world().size(); }

  [[nodiscard]] RuntimeReport run(const Launch& launch, const RankProgram& program) override;
  [[nodiscard]] std::string name() const override { return name_; }
  [[nodiscard]] Range local_ranks(std::int32_t /*world_size*/) const override {
    return {session_->world().rank(), session_->world().rank() + 1};
  }
  [[nodiscard]] std::int32_t processes_per_gpu(ComputeDevice device,
                                               const World& world) const override;
  [[nodiscard]] bool has_failed() const override { return has_failed_; }
  [[nodiscard]] std::vector<std::int64_t> sum_over_job(
      const std::vector<std::int64_t>& values) override;

  /// Within `run`: a group of the same ranks, for host memory whatever the backend.
  [[nodiscard]] std::unique_ptr<Communicator> host_group(std::int32_t rank_count,
                                                         const std::string& name);

  /// Makes the other processes throw. Call it before unwinding through streams, which would wait
  /// for collectives that can no longer end.
  void fail(const std::exception& error);

 private:
  /// This process's. Null for the CPU.
  [[nodiscard]] std::shared_ptr<Gpu> gpu_for(const Launch& launch) const;

  std::unique_ptr<MpiSession> session_;
  std::unique_ptr<NcclSession> nccl_;
  std::string name_ = "mpi";
  bool has_failed_ = false;
};

}  // namespace shardsim::sim
