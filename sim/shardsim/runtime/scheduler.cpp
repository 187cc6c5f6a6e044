#include "shardsim/runtime/scheduler.h"

#include <algorithm>

namespace shardsim::sim::runtime {
namespace {

// Pipelines have up to this many streams; further ones share the fate of an earlier one.
constexpr std::int32_t kStarvableLanes = 4;

}  // namespace

// Consecutive seeds take the strategies in turn, so that any six of them try all.
Scheduler::Scheduler(std::uint64_t seed, std::int32_t world_size, Rank slow_rank)
    : random_(seed),
      strategy_(static_cast<Strategy>(seed % kStrategyCount)),
      starved_lane_(static_cast<std::int32_t>(seed / kStrategyCount % kStarvableLanes)),
      starved_rank_(static_cast<Rank>(draw(world_size))),
      draws_per_shift_(std::int64_t{world_size} << (3 + draw(6))),
      slow_rank_(slow_rank) {}

std::int64_t Scheduler::draw(std::int64_t bound) { return random_.at(++draw_count_).below(bound); }

std::size_t Scheduler::tier_of(const Actor& actor) const {
  const bool is_host = actor.lane() == Actor::kHostLane;
  const bool is_group = actor.lane() == Actor::kGroupLane;
  if (!is_group && actor.rank() == slow_rank_) return kStrategyTiers;
  switch (strategy_) {
    case Strategy::Uniform:
      return 0;
    case Strategy::EagerStreams:
      return is_host ? 1 : 0;
    case Strategy::LazyStreams:
      return is_host ? 0 : 1;
    case Strategy::StarvedLane:
      return !is_host && !is_group && (actor.lane() - 1) % kStarvableLanes == starved_lane_ ? 1 : 0;
    case Strategy::StarvedRank:
      return !is_group && actor.rank() == starved_rank_ ? 1 : 0;
    case Strategy::ShiftingPriorities:
      return random_.at(-draw_count_ / draws_per_shift_)
          .at(actor.rank())
          .at(actor.lane())
          .below(kStrategyTiers);
  }
  return 0;
}

void Scheduler::make_ready(Actor& actor) {
  tiers_[tier_of(actor)].push_back(&actor);
  ++ready_count_;
}

Actor& Scheduler::pick() {
  std::vector<Actor*>& tier =
      *std::ranges::find_if(tiers_, [](const auto& ready) { return !ready.empty(); });
  std::swap(tier[draw(count_of(tier))], tier.back());
  Actor& actor = *tier.back();
  tier.pop_back();
  --ready_count_;
  fingerprint_ = fingerprint_.at(actor.rank()).at(actor.lane());
  return actor;
}

}  // namespace shardsim::sim::runtime
