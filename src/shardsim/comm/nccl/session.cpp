#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <climits>
#include <cstdio>
#include <cstdlib>

#include "shardsim/comm/nccl/transport.h"
#include "shardsim/comm/tensor_collectives.h"
#include "shardsim/core/hash.h"

namespace shardsim {
namespace nccl {
namespace {

/// The same for the ranks that choose among the same GPUs. A scheduler may show each its own.
std::int64_t gpu_pool_key() {
  std::array<char, HOST_NAME_MAX + 1> host{};
  ::gethostname(host.data(), HOST_NAME_MAX);
  const char* const visible = std::getenv("CUDA_VISIBLE_DEVICES");
  return static_cast<std::int64_t>(
      hash_text(fmt::format("{} {}", host.data(), visible == nullptr ? "" : visible)));
}

std::int32_t choose_gpu(Stream& host, Communicator& world, std::int32_t gpu_count) {
  const std::int64_t key = gpu_pool_key();
  const std::vector<std::int64_t> keys =
      download(host, all_gather(host, world, {"hosts"}, upload(host, std::vector{key}, "host")));
  require_gpu_per_rank(static_cast<std::int32_t>(std::ranges::count(keys, key)), gpu_count);
  return static_cast<std::int32_t>(std::count(keys.begin(), keys.begin() + world.rank(), key));
}

std::vector<std::byte> share_unique_id(Stream& host, Communicator& world) {
  const std::vector<std::byte> own =
      world.rank() == 0 ? make_unique_id() : std::vector<std::byte>();
  return gather_from_all(host, world, {"NCCL's unique id"}, own).front();
}

class OneGpuSession final : public NcclSession {
 public:
  OneGpuSession(MpiSession& mpi, const NcclOptions& options) : mpi_(mpi) {
    require_nccl();
    const std::unique_ptr<Stream> host = make_cpu_device()->create_stream("NCCL start");
    gpu_ = options.open_gpu(choose_gpu(*host, mpi.world(), options.gpu_count));
    queue_ = gpu_->create_queue();
    queue_->make_current();
    std::unique_ptr<Link> link =
        open_link(share_unique_id(*host, mpi.world()), mpi.world().rank(), mpi.world().size());
    mpi.await_all("the start of NCCL", [&] { return link->is_ready(); });
    transport_ = std::make_shared<Transport>(std::move(link), options.add);
    world_ = mpi.world_over(transport_);
  }

  ~OneGpuSession() override {
    const std::unique_ptr<Link> link = transport_->take_link();
    if (!link || mpi_.has_failed() || std::uncaught_exceptions() > exceptions_at_start_) return;
    try {
      queue_->make_current();
      link->finalize();
      mpi_.await_all("the end of NCCL", [&] { return link->is_ready(); });
      link->destroy();
    } catch (const std::exception& error) {
      // Every payload has arrived by now, so the results stand.
      mpi_.fail(error.what());
      if (mpi_.world().rank() != 0) return;
      std::fprintf(stderr, "warning: NCCL did not end cleanly: %s\n", error.what());
      mpi_.mark_failure_reported();
    }
  }

  const std::shared_ptr<Gpu>& gpu() const override { return gpu_; }
  Communicator& world() override { return *world_; }

 private:
  MpiSession& mpi_;
  std::shared_ptr<Gpu> gpu_;
  std::unique_ptr<GpuQueue> queue_;  // Only to make the GPU current.
  std::shared_ptr<Transport> transport_;
  std::unique_ptr<Communicator> world_;
  int exceptions_at_start_ = std::uncaught_exceptions();
};

}  // namespace
}  // namespace nccl

void require_gpu_per_rank(std::int32_t rank_count, std::int32_t gpu_count) {
  if (rank_count <= gpu_count) return;
  throw EnvironmentError(fmt::format(
      "NCCL needs a GPU for each rank, but this machine has {} for {}\n"
      "  use fewer ranks, or run any number on one GPU with --backend sim --device cuda",
      gpu_count, rank_count));
}

std::unique_ptr<NcclSession> start_nccl(MpiSession& mpi, const NcclOptions& options) {
  SHARDSIM_ASSERT(options.add != nullptr);
  return std::make_unique<nccl::OneGpuSession>(mpi, options);
}

}  // namespace shardsim
