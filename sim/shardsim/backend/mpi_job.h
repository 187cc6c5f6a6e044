#pragma once

#include <cstdint>
#include <exception>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "shardsim/backend/compute_device.h"
#include "shardsim/comm/mpi_session.h"
#include "shardsim/runtime/simulation.h"

namespace shardsim {
class NcclSession;
}

namespace shardsim::sim {

/// This process as one of a job's, all of which make the same calls. The first is the one that
/// judges and speaks.
class MpiJob {
 public:
  explicit MpiJob(const MpiOptions& options);
  /// Requires that the first process has reported any failure that it met.
  ~MpiJob();

  /// Collective. From now on NCCL moves the payloads of `run`, which must be on `gpu`.
  void use_nccl(ComputeDevice device);
  /// As results name it.
  [[nodiscard]] const std::string& backend() const { return backend_; }
  /// This process's. Null for the CPU.
  [[nodiscard]] std::shared_ptr<Gpu> gpu(ComputeDevice device, std::uint64_t schedule_seed) const;

  [[nodiscard]] bool is_first() const { return session_->world().rank() == 0; }
  [[nodiscard]] std::int32_t size() const { return session_->world().size(); }
  /// After a failure no further collective can run.
  [[nodiscard]] bool has_failed() const { return has_failed_; }

  /// Runs `program` on the first `rank_count` processes, while the rest wait. One rank's error ends
  /// them all; on every rank, bad input is still an InputError.
  [[nodiscard]] RuntimeReport run(std::int32_t rank_count,
                                  const std::function<void(Communicator&)>& program);

  /// Within `run`: a group of the same ranks, for host memory whatever the backend.
  [[nodiscard]] std::unique_ptr<Communicator> host_group(std::int32_t rank_count,
                                                         const std::string& name);

  /// Makes the other processes throw. Call it before unwinding through streams, which would wait
  /// for collectives that can no longer end.
  void fail(const std::exception& error);

  /// The first process's values.
  [[nodiscard]] std::vector<std::int64_t> share(const std::vector<std::int64_t>& values);
  [[nodiscard]] std::vector<std::int64_t> sum_over_job(const std::vector<std::int64_t>& values);

 private:
  std::unique_ptr<MpiSession> session_;
  std::unique_ptr<NcclSession> nccl_;
  std::string backend_ = "mpi";
  bool has_failed_ = false;
};

}  // namespace shardsim::sim
