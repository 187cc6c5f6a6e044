#include "shardsim/comm/nccl/transport.h"

#include <algorithm>
#include <utility>

namespace shardsim::nccl {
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
    if (region.size_bytes == 0 || region.allocation->gpu_memory() != nullptr) continue;
    throw InvariantError('"' + std::string(work.label) + "\" gives NCCL the buffer \"" +
                         region.allocation->label() + "\", which is not on the GPU");
  }
}

}  // namespace

void Transport::enqueue(Stream& stream, Work work) {
  require_gpu_memory(work, work.reads);
  require_gpu_memory(work, work.writes);
  const std::lock_guard lock(order_mutex_);
  if (last_collective_) stream.wait(last_collective_, "one order of NCCL's launches");
  stream.enqueue(std::move(work));
  last_collective_ = stream.record();
}

void Transport::move(GpuQueue& queue, const Payload& payload, std::span<const Rank> world_ranks,
                     const AwaitPeers& await) {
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

std::unique_ptr<Link> Transport::take_link() {
  const std::lock_guard lock(link_mutex_);
  return std::move(link_);
}

}  // namespace shardsim::nccl
