#include "shardsim/runtime/pairwise_transfers.h"

#include <fmt/core.h>

#include <deque>
#include <functional>
#include <map>
#include <vector>

#include "shardsim/comm/matching.h"
#include "shardsim/embedding/parts.h"
#include "shardsim/runtime/simt/emulated_gpu.h"

namespace shardsim::sim::runtime {
namespace {

/// What all members do up to one `finish`.
struct TransferRound {
  struct Pair {
    std::vector<std::span<const std::byte>> sends;
    std::vector<std::span<std::byte>> receives;
  };

  std::vector<std::function<void()>> local_work;
  std::map<std::pair<Rank, Rank>, Pair> pairs;  ///< By sender and receiver.
};

/// A member's steps do not depend on the bytes, so all are noted first, and then run in turn.
class NotedTransfers final : public Transfers {
 public:
  explicit NotedTransfers(GpuQueue* gpu) : gpu_(gpu) {}

  void note(const Payload& payload) {
    member_ = payload.member;
    round_ = 0;
    unfinished_.clear();
    move_payload(*this, payload);
  }

  void run() {
    for (const TransferRound& round : rounds_) {
      for (const std::function<void()>& work : round.local_work) work();
      for (const auto& [ends, pair] : round.pairs) deliver(ends.first, ends.second, pair);
    }
  }

  void send(Rank member, const std::byte* from, std::size_t size_bytes) override {
    unfinished_.emplace_back([=, this] {
      round().pairs[{member_, member}].sends.emplace_back(from, size_bytes);
    });
  }
  void receive(Rank member, std::byte* to, std::size_t size_bytes) override {
    unfinished_.emplace_back([=, this] {
      round().pairs[{member, member_}].receives.emplace_back(to, size_bytes);
    });
  }
  void finish() override {
    for (const std::function<void()>& post : unfinished_) post();
    unfinished_.clear();
    ++round_;
  }
  void copy(std::byte* to, const std::byte* from, std::size_t size_bytes) override {
    round().local_work.emplace_back([=, this] { copy_on(gpu_, to, from, size_bytes); });
  }
  void add(ElementType type, std::byte* sums, const std::byte* terms,
           std::size_t size_bytes) override {
    round().local_work.emplace_back([=, this] { add_on(gpu_, type, sums, terms, size_bytes); });
  }
  std::byte* scratch(std::size_t size_bytes) override {
    if (gpu_ != nullptr) return gpu_->scratch(size_bytes);
    return scratch_.emplace_back(size_bytes, std::byte{kUnsetByte}).data();
  }

 private:
  TransferRound& round() {
    if (round_ >= rounds_.size()) rounds_.resize(round_ + 1);
    return rounds_[round_];
  }

  void deliver(Rank from, Rank to, const TransferRound::Pair& pair) {
    const auto size_of = [](const auto& bytes) { return bytes.size(); };
    if (!std::ranges::equal(pair.sends, pair.receives, {}, size_of, size_of)) {
      throw InvariantError(fmt::format(
          "in a transport's collective, member {} sends other messages than member {} receives",
          from, to));
    }
    for (std::size_t i = 0; i < pair.sends.size(); ++i) {
      copy_on(gpu_, pair.receives[i].data(), pair.sends[i].data(), pair.sends[i].size());
    }
  }

  GpuQueue* gpu_;
  Rank member_ = 0;
  std::size_t round_ = 0;
  std::vector<TransferRound> rounds_;
  std::vector<std::function<void()>> unfinished_;  ///< A real transport need not start these.
  std::deque<std::vector<std::byte>> scratch_;
};

}  // namespace

void copy_on(GpuQueue* gpu, std::byte* to, const std::byte* from, std::size_t size_bytes) {
  if (gpu == nullptr) {
    copy_payload(to, from, size_bytes);
  } else if (to != from) {
    gpu->copy(to, from, size_bytes);
  }
}

void add_on(GpuQueue* gpu, ElementType type, std::byte* sums, const std::byte* terms,
            std::size_t size_bytes) {
  if (gpu == nullptr) return add_elements(type, sums, terms, size_bytes);
  // Only the emulator's queues have no CUDA stream.
  const GpuAdder add = gpu->native() == nullptr ? on_emulator::adder() : cuda_adder();
  add(*gpu, type, sums, terms, size_bytes);
}

void move_pairwise(std::span<const Payload> payloads, GpuQueue* gpu) {
  NotedTransfers transfers(gpu);
  for (const Payload& payload : payloads) transfers.note(payload);
  transfers.run();
  if (gpu == nullptr) return;
  gpu->drain();
  gpu->release_scratch();
}

}  // namespace shardsim::sim::runtime
