#include "shardsim/backend/mpi_job.h"

#include <map>
#include <numeric>
#include <string_view>
#include <utility>

#include "shardsim/comm/nccl_session.h"
#include "shardsim/comm/tensor_collectives.h"
#include "shardsim/core/names.h"
#include "shardsim/device/gpu.h"
#include "shardsim/kernels/gpu_sum.h"
#include "shardsim/plan/arithmetic.h"

namespace shardsim::sim {
namespace {

// Other ranks hear of an error only in words, so these, like kLackingWords, give its exit status.
constexpr std::string_view kBadInputWords = "bad input: ";

std::exception_ptr original_of(const RankLostError& lost) {
  const std::string message = lost.what();
  const std::string_view cause = std::string_view(message).substr(message.find(": ") + 2);
  if (cause.starts_with(kLackingWords)) return std::make_exception_ptr(EnvironmentError(message));
  if (!cause.starts_with(kBadInputWords)) return std::current_exception();
  const std::size_t remedy = std::min(message.find("\n  "), message.size());
  return std::make_exception_ptr(
      InputError(message.substr(0, remedy), message.substr(std::min(remedy + 3, message.size()))));
}

RuntimeFailure failure_of(const std::exception& error, Rank rank) {
  if (const auto* mismatch = dynamic_cast<const CollectiveMismatchError*>(&error)) {
    return {FailureKind::CollectiveMismatch, error.what(), mismatch->ranks(), mismatch->step(),
            mismatch->table()};
  }
  if (const auto* stall = dynamic_cast<const RankStalledError*>(&error)) {
    return {FailureKind::Deadlock, error.what(), stall->ranks(),
            stall->step(),         "",           std::current_exception()};
  }
  if (const auto* lost = dynamic_cast<const RankLostError*>(&error)) {
    return {FailureKind::RankError, error.what(), lost->ranks(),
            lost->step(),           "",           original_of(*lost)};
  }
  return {.message = "rank " + std::to_string(rank) + ": " + error.what(),
          .ranks = {rank},
          .error = std::current_exception()};
}

std::unique_ptr<Communicator> first_ranks(Communicator& job, std::int32_t rank_count,
                                          const std::string& name) {
  std::vector<Rank> members(rank_count);
  std::iota(members.begin(), members.end(), 0);
  return job.subgroup(members, name);
}

NcclOptions nccl_options_for(ComputeDevice device, Rank rank) {
  if (device == ComputeDevice::Cuda) return {.add = cuda_adder()};
  return {.add = on_emulator::adder(),
          .gpu_ids = {"the emulator of rank " + std::to_string(rank)},
          .open_gpu = [=](std::int32_t /*index*/) { return open_gpu(device, rank); }};
}

// Every rank throws it at the same point of the program, so all that is enqueued can still finish.
struct RunStopped {};

class ProcessRank final : public RankContext {
 public:
  ProcessRank(MpiJob& job, const Launch& launch, Communicator& world, std::shared_ptr<Gpu> gpu)
      : job_(job), launch_(launch), world_(world), gpu_(std::move(gpu)) {}

  Communicator& communicator() override { return world_; }

  Device& device() override {
    return device({gpu_ ? DeviceKind::Cuda : DeviceKind::Cpu,
                   world_.rank() % launch_.ranks.world.local_size});
  }

  Device& device(DeviceId id) override {
    if (!gpu_ && id.kind != DeviceKind::Cpu) {
      throw EnvironmentError("real processes have no " + to_string(id) +
                             " without --device cuda; --backend sim simulates one");
    }
    std::unique_ptr<Device>& known = devices_[{id.kind, id.index}];
    if (!known) {
      known = gpu_ ? make_gpu_device(gpu_, id, launch_.streams)
                   : make_cpu_device(launch_.streams, id.index);
    }
    return *known;
  }

  void stop_simulation() override { throw RunStopped(); }
  void announce_error(const std::exception& error) override { job_.fail(error); }

 private:
  MpiJob& job_;
  const Launch& launch_;
  Communicator& world_;
  std::shared_ptr<Gpu> gpu_;
  std::map<std::pair<DeviceKind, std::int32_t>, std::unique_ptr<Device>> devices_;
};

}  // namespace

MpiJob::MpiJob(const MpiOptions& options) : session_(start_mpi(options)) {}

MpiJob::~MpiJob() {
  if (has_failed_ && is_first()) session_->mark_failure_reported();
}

void MpiJob::use_nccl(ComputeDevice device) {
  throw_any_failure(run({{.world = {size(), size()}}}, [&](RankContext& /*rank*/) {
    nccl_ = start_nccl(*session_, nccl_options_for(device, session_->world().rank()));
    name_ = require_nccl().is_stand_in ? "nccl-stand-in" : "nccl";
  }));
}

std::shared_ptr<Gpu> MpiJob::gpu_for(const Launch& launch) const {
  if (nccl_ && launch.device != ComputeDevice::Cpu) return nccl_->gpu();
  return open_gpu(launch.device, launch.ranks.schedule_seed, session_->world().rank());
}

std::int32_t MpiJob::processes_per_gpu(ComputeDevice device, const World& world) const {
  if (nccl_ || device != ComputeDevice::Cuda) return 1;
  return static_cast<std::int32_t>(
      divide_rounding_up(world.local_size, std::max(cuda_gpu_count(), 1)));
}

std::unique_ptr<Communicator> MpiJob::host_group(std::int32_t rank_count, const std::string& name) {
  return first_ranks(session_->world(), rank_count, name);
}

void MpiJob::fail(const std::exception& error) {
  has_failed_ = true;
  std::string_view kind;
  if (dynamic_cast<const InputError*>(&error) != nullptr) kind = kBadInputWords;
  if (dynamic_cast<const EnvironmentError*>(&error) != nullptr) kind = kLackingWords;
  session_->fail(std::string(kind) + error.what());
}

RuntimeReport MpiJob::run(const Launch& launch, const RankProgram& program) {
  const std::int32_t rank_count = launch.ranks.world.size;
  SHARDSIM_ASSERT(!has_failed_ && rank_count <= size());
  Communicator& job = nccl_ ? nccl_->world() : session_->world();
  const std::int64_t matched_before = session_->matched_collectives();
  RuntimeReport report;
  try {
    if (job.rank() < rank_count) {
      const std::unique_ptr<Communicator> world = first_ranks(job, rank_count, "world");
      ProcessRank rank(*this, launch, *world, gpu_for(launch));
      try {
        program(rank);
      } catch (const RunStopped&) {
        report.stopped = true;
      }
    }
    report.matched_collectives =
        sum_over_job({session_->matched_collectives() - matched_before})[0];
    report.finished_ranks = rank_count;
  } catch (const std::exception& error) {
    fail(error);
    report.failure = failure_of(error, job.rank());
  }
  return report;
}

std::vector<std::int64_t> MpiJob::sum_over_job(const std::vector<std::int64_t>& values) {
  const std::unique_ptr<Stream> stream = make_cpu_device()->create_stream("job");
  const Tensor<std::int64_t> sums = upload(*stream, values, "end of run");
  all_reduce(*stream, session_->world(), {"end of run"}, sums);
  return download(*stream, sums);
}

}  // namespace shardsim::sim
