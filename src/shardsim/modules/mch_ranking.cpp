#include "shardsim/modules/mch_ranking.h"

#include <algorithm>
#include <cmath>
#include <limits>

namespace shardsim::collision {
namespace {

constexpr std::int64_t kMaxCachedAge = 1 << 16;

constexpr auto kIsBetter = [](const Contender& a, const Contender& b) {
  if (a.score != b.score) return a.score > b.score;
  return a.count != b.count ? a.count > b.count : a.id < b.id;
};

constexpr auto kIsWorse = [](const Contender& a, const Contender& b) { return kIsBetter(b, a); };

}  // namespace

float Scorer::uncached_decay(std::int64_t age) {
  const auto decay_at = [&](std::int64_t steps) {
    const auto base = static_cast<double>(steps);
    return static_cast<float>(exponent_ == 1 ? base : std::pow(base, double{exponent_}));
  };
  if (age >= kMaxCachedAge) return decay_at(age);
  while (count_of(decays_) <= age) decays_.push_back(decay_at(count_of(decays_)));
  return decays_[age];
}

void sort_best_first(std::vector<Contender>& contenders) {
  std::ranges::sort(contenders, kIsBetter);
}

const RoundResult& Ranking::decide(std::span<const Usage> residents, std::int64_t free_count,
                                   std::int64_t now) {
  std::vector<Contender>& winners = result_.winners;
  std::vector<Contender>& losers = result_.losers;
  winners.swap(candidates_);
  candidates_.clear();
  losers.clear();
  if (winners.empty()) return result_;

  const bool contested = count_of(winners) > free_count;
  const std::int64_t worst_resident = contested ? score_residents(residents, now) : 0;
  const std::int64_t to_beat = free_count > 0 ? scorer_.score(0, 0, now) : worst_resident;
  std::erase_if(winners, [&](const Contender& candidate) { return candidate.score <= to_beat; });
  sort_best_first(winners);
  if (count_of(winners) <= free_count) return result_;

  const std::span<const Contender> challengers = std::span(winners).subspan(free_count);
  find_worst(residents, challengers.front().score, count_of(challengers));
  sort_best_first(losers);
  std::int64_t beaten = 0;
  while (beaten < count_of(losers) && challengers[beaten].score > losers.rbegin()[beaten].score) {
    ++beaten;
  }
  losers.erase(losers.begin(), losers.end() - beaten);
  winners.resize(free_count + beaten);
  return result_;
}

/// Returns the lowest score.
std::int64_t Ranking::score_residents(std::span<const Usage> residents, std::int64_t now) {
  resident_scores_.resize(residents.size());
  std::int64_t lowest = std::numeric_limits<std::int64_t>::max();
  for (std::size_t i = 0; i < residents.size(); ++i) {
    resident_scores_[i] = scorer_.score(residents[i].count, residents[i].time, now);
    lowest = std::min(lowest, resident_scores_[i]);
  }
  return lowest;
}

/// Lists as losers the `count` worst residents that score below `below_score`, in no order.
void Ranking::find_worst(std::span<const Usage> residents, std::int64_t below_score,
                         std::int64_t count) {
  std::vector<Contender>& worst = result_.losers;
  Contender cutoff{.score = below_score, .id = std::numeric_limits<std::int64_t>::max()};
  const auto trim = [&] {
    std::ranges::nth_element(worst, worst.begin() + count, kIsWorse);
    cutoff = worst[count];
    worst.resize(count);
  };
  for (std::int64_t i = 0; i < count_of(residents); ++i) {
    if (resident_scores_[i] > cutoff.score) continue;
    const Contender resident{resident_scores_[i], 0, residents[i].id, i};
    if (!kIsWorse(resident, cutoff)) continue;
    worst.push_back(resident);
    if (count_of(worst) > 2 * count) trim();
  }
  if (count_of(worst) > count) trim();
}

}  // namespace shardsim::collision
