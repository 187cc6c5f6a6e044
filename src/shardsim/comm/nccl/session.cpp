#include <fmt/core.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <mutex>
#include <numeric>
#include <set>
#include <string_view>
#include <utility>

#include "shardsim/comm/nccl/link.h"
#include "shardsim/comm/nccl_session.h"
#include "shardsim/comm/tensor_collectives.h"
#include "shardsim/comm/transfers.h"
#include "shardsim/core/hash.h"

namespace shardsim {
namespace nccl {
namespace {

class GroupedTransfers final : public Transfers {
 public:
  GroupedTransfers(Link& link, GpuQueue& queue, GpuAdder adder, std::span<const Rank> world_ranks,
                   const AwaitPeers& await)
      : link_(link), queue_(queue), add_(adder), world_ranks_(world_ranks), await_(await) {}

  void send(Rank member, const std::byte* from, std::size_t size_bytes) override {
    messages_.push_back({.peer = world_ranks_[member], .from = from, .size_bytes = size_bytes});
  }
  void receive(Rank member, std::byte* to, std::size_t size_bytes) override {
    messages_.push_back({.peer = world_ranks_[member], .to = to, .size_bytes = size_bytes});
  }

  void finish() override {
    if (messages_.empty()) return;
    std::vector<Rank> peers(messages_.size());
    std::ranges::transform(messages_, peers.begin(), &Message::peer);
    link_.launch(std::exchange(messages_, {}), queue_.native());
    // Until then the kernel may not be on the stream, and a mark would come before it.
    await_(peers, [&] { return link_.is_ready(); });
    const std::shared_ptr<const GpuMark> end = queue_.mark();
    // A kernel that has met an error may also end, so the state is read after the mark.
    await_(peers, [&] {
      const bool has_ended = end->has_passed();
      return link_.is_ready() && has_ended;
    });
  }

  void copy(std::byte* to, const std::byte* from, std::size_t size_bytes) override {
    queue_.copy(to, from, size_bytes);
  }
  void add(ElementType type, std::byte* sums, const std::byte* terms,
           std::size_t size_bytes) override {
    add_(queue_, type, sums, terms, size_bytes);
  }
  std::byte* scratch(std::size_t size_bytes) override { return queue_.scratch(size_bytes); }

 private:
  Link& link_;
  GpuQueue& queue_;
  GpuAdder add_;
  std::span<const Rank> world_ranks_;
  const AwaitPeers& await_;
  std::vector<Message> messages_;
};

void require_gpu_memory(const Work& work, const std::vector<Region>& regions) {
  for (const Region& region : regions) {
    if (region.size_bytes == 0 || region.allocation->gpu()) continue;
    throw InvariantError('"' + std::string(work.label) + "\" gives NCCL the buffer \"" +
                         region.allocation->label() + "\", which is not on the GPU");
  }
}

/// Moves the payloads of all groups over one NCCL communicator.
///
/// An NCCL kernel holds its GPU until the peer's runs, so two that start in opposite orders on two
/// GPUs may wait for each other for ever. Here each collective's stream first waits for the
/// collective enqueued before it, and its launch returns only once the GPU has finished it. So all
/// ranks follow their programs' order, and one thread at a time is in NCCL. A CUDA call that waits
/// for the whole GPU, as freeing memory may, is safe too: the rank whose launch it delays has no
/// NCCL kernel running.
///
/// Sends and receives involve only their two ends, so a subgroup needs no communicator of its own.
class Transport final : public GpuTransport {
 public:
  Transport(std::unique_ptr<Link> link, GpuAdder add) : link_(std::move(link)), add_(add) {}

  void enqueue(Stream& stream, Work work) override {
    require_gpu_memory(work, work.reads);
    require_gpu_memory(work, work.writes);
    const std::lock_guard lock(order_mutex_);
    if (last_collective_) stream.wait(last_collective_, "one order of NCCL's launches");
    stream.enqueue(std::move(work));
    last_collective_ = stream.record();
  }

  /// Aborts the communicator before it throws.
  void move(GpuQueue& queue, const Payload& payload, std::span<const Rank> world_ranks,
            const AwaitPeers& await) override {
    const std::lock_guard lock(link_mutex_);
    if (!link_) throw InvariantError("a collective ran after its NCCL session had ended");
    try {
      GroupedTransfers transfers(*link_, queue, add_, world_ranks, await);
      move_payload(transfers, payload);
    } catch (const std::exception&) {
      link_.reset();
      throw;
    }
  }

  /// Null if it was aborted. Nothing can be moved afterwards.
  [[nodiscard]] std::unique_ptr<Link> take_link() {
    const std::lock_guard lock(link_mutex_);
    return std::move(link_);
  }

 private:
  std::mutex order_mutex_;
  std::shared_ptr<Event> last_collective_;
  std::mutex link_mutex_;
  std::unique_ptr<Link> link_;
  GpuAdder add_;
};

/// Whether ranks may share a GPU, so that a machine with one can test what is sent between them.
bool ranks_may_share_gpus() {
  const char* const value = std::getenv("SHARDSIM_SHARE_GPUS");
  return value != nullptr && std::string_view(value) == "1";
}

/// A scheduler may show each rank other GPUs under the same numbers, so they go by UUID. Ranks that
/// see fewer choose first, and each takes the first of its GPUs that is left.
std::int32_t choose_gpu(Stream& host, Communicator& world, const std::vector<std::string>& ids) {
  std::vector<std::int64_t> own(ids.size());
  std::ranges::transform(ids, own.begin(), [](const std::string& id) {
    return static_cast<std::int64_t>(hash_text(id));
  });
  const std::vector<std::vector<std::int64_t>> seen = gather_from_all(host, world, {"GPUs"}, own);
  std::vector<Rank> order(seen.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](Rank rank) { return seen[rank].size(); });
  std::set<std::int64_t> taken;
  std::int32_t chosen = 0;
  for (const Rank rank : order) {
    const std::vector<std::int64_t>& gpus = seen[rank];
    const auto left =
        std::ranges::find_if(gpus, [&](auto gpu) { return taken.insert(gpu).second; });
    if (rank == world.rank() && left != gpus.end())
      chosen = static_cast<std::int32_t>(left - gpus.begin());
    if (left != gpus.end()) continue;
    const auto rivals = std::ranges::count_if(seen, [&](const auto& others) {
      return &others == &gpus || std::ranges::find_first_of(others, gpus) != others.end();
    });
    require_gpu_per_rank(static_cast<std::int32_t>(rivals), static_cast<std::int32_t>(gpus.size()));
  }
  return chosen;
}

std::vector<std::byte> share_unique_id(Stream& host, Communicator& world) {
  const std::vector<std::byte> own =
      world.rank() == 0 ? make_unique_id() : std::vector<std::byte>();
  return gather_from_all(host, world, {"NCCL's unique id"}, own).front();
}

class OneGpuSession final : public NcclSession {
 public:
  OneGpuSession(MpiSession& mpi, const NcclOptions& options) : mpi_(mpi) {
    // NCCL refuses two ranks on one GPU unless it takes them to be on different machines.
    if (ranks_may_share_gpus())
      ::setenv("NCCL_HOSTID", std::to_string(mpi.world().rank()).c_str(), 1);
    require_nccl();
    const std::unique_ptr<Stream> host = make_cpu_device()->create_stream("NCCL start");
    gpu_ = options.open_gpu(choose_gpu(*host, mpi.world(), options.gpu_ids));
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
  if (rank_count <= gpu_count || (gpu_count > 0 && nccl::ranks_may_share_gpus())) return;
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
