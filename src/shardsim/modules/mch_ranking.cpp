#include "shardsim/modules/mch_ranking.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

namespace shardsim::collision {
namespace {

constexpr std::int64_t kMaxCachedAge = 1 << 16;

constexpr std::int64_t kSampleSize = 256;

bool is_better(const Contender& a, const Contender& b) {
  if (a.score != b.score) return a.score > b.score;
  return a.count != b.count ? a.count > b.count : a.id < b.id;
}

/// The keys of is_better in turn, each to be sorted in ascending order.
constexpr int kKeyCount = 3;

template <int Key>
std::int64_t sort_key(const Contender& contender) {
  if constexpr (Key == 0) return ~contender.score;
  if constexpr (Key == 1) return ~contender.count;
  return contender.id;
}

void insertion_sort(std::span<Contender> items) {
  for (std::size_t i = 1; i < items.size(); ++i) {
    const Contender item = items[i];
    std::size_t at = i;
    for (; at > 0 && is_better(item, items[at - 1]); --at) items[at] = items[at - 1];
    items[at] = item;
  }
}

/// A radix sort from the most significant digit of the key's actual range. Most contenders tie on
/// all but their ids, where a comparison sort would mispredict half of its branches.
template <int Key>
void radix_sort(std::span<Contender> items, std::span<Contender> scratch) {
  constexpr std::size_t kFewItems = 16;
  constexpr int kMostDigitBits = 12;
  if (items.size() <= kFewItems) return insertion_sort(items);

  std::int64_t least = sort_key<Key>(items.front());
  std::int64_t most = least;
  for (const Contender& item : items) {
    least = std::min(least, sort_key<Key>(item));
    most = std::max(most, sort_key<Key>(item));
  }
  if (least == most) {
    if constexpr (Key + 1 < kKeyCount) radix_sort<Key + 1>(items, scratch);
    return;
  }
  const auto offset = [&](std::int64_t key) {
    return static_cast<std::uint64_t>(key) - static_cast<std::uint64_t>(least);
  };
  const int digit_bits = std::min(static_cast<int>(std::bit_width(items.size())), kMostDigitBits);
  const int shift = std::max(static_cast<int>(std::bit_width(offset(most))) - digit_bits, 0);
  const auto digit = [&](const Contender& item) { return offset(sort_key<Key>(item)) >> shift; };

  std::vector<std::size_t> cursors((offset(most) >> shift) + 1);
  for (const Contender& item : items) ++cursors[digit(item)];
  std::exclusive_scan(cursors.begin(), cursors.end(), cursors.begin(), std::size_t{0});
  for (const Contender& item : items) scratch[cursors[digit(item)]++] = item;
  std::copy_n(scratch.begin(), items.size(), items.begin());

  std::size_t begin = 0;
  for (const std::size_t end : cursors) {
    if (end - begin > 1) radix_sort<Key>(items.subspan(begin, end - begin), scratch);
    begin = end;
  }
}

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

void sort_best_first(std::vector<Contender>& contenders, std::vector<Contender>& scratch) {
  if (scratch.size() < contenders.size()) scratch.resize(contenders.size());
  radix_sort<0>(contenders, scratch);
}

const RoundResult& Ranking::decide(std::span<const Usage> residents, std::int64_t free_count,
                                   std::int64_t now) {
  std::vector<Contender>& winners = result_.winners;
  std::vector<Contender>& losers = result_.losers;
  winners.swap(candidates_);
  candidates_.clear();
  losers.clear();
  if (count_of(winners) > free_count) list_endangered(residents, free_count, now);
  sort_best_first(losers, scratch_);

  std::int64_t to_beat = std::numeric_limits<std::int64_t>::max();
  if (!losers.empty()) to_beat = losers.back().score;
  if (free_count > 0) to_beat = scorer_.score(0, 0, now);
  std::erase_if(winners, [&](const Contender& candidate) { return candidate.score <= to_beat; });
  sort_best_first(winners, scratch_);

  const std::int64_t filled = std::min(free_count, count_of(winners));
  const std::int64_t duels = std::min(count_of(winners) - filled, count_of(losers));
  std::int64_t beaten = 0;
  while (beaten < duels && winners[filled + beaten].score > losers.rbegin()[beaten].score) ++beaten;
  losers.erase(losers.begin(), losers.end() - beaten);
  winners.resize(filled + beaten);
  return result_;
}

/// Lists as losers the residents below a cutoff. That is enough if there are as many of them as
/// there are candidates who beat the cutoff and find no free slot. A sample of the residents gives
/// a cutoff that nearly always is, so that they are read once and few are sorted.
void Ranking::list_endangered(std::span<const Usage> residents, std::int64_t free_count,
                              std::int64_t now) {
  const auto challenger_count = [&](const Contender& cutoff) {
    return std::ranges::count_if(
               result_.winners,
               [&](const Contender& other) { return other.score > cutoff.score; }) -
           free_count;
  };
  const std::int64_t stride = count_of(residents) / kSampleSize;
  sample_.clear();
  for (std::int64_t i = 0; stride > 1 && i < kSampleSize; ++i) {
    sample_.push_back(contender_at(residents, i * stride, now));
  }
  sort_best_first(sample_, scratch_);
  std::ranges::reverse(sample_);

  // About i × stride residents are below sample i, give or take sqrt(i) × stride.
  const auto too_low = [&](const Contender& cutoff) {
    const auto below = static_cast<double>(&cutoff - sample_.data());
    return std::max(below - 2 * std::sqrt(below), 0.0) * static_cast<double>(stride) <
           static_cast<double>(challenger_count(cutoff));
  };
  for (std::int64_t i = std::ranges::partition_point(sample_, too_low) - sample_.begin();
       i < count_of(sample_); i = 2 * i + 1) {
    list_worse_than(sample_[i], residents, now);
    if (count_of(result_.losers) >= challenger_count(sample_[i])) return;
  }
  list_worse_than({.score = std::numeric_limits<std::int64_t>::max()}, residents, now);
}

void Ranking::list_worse_than(const Contender& cutoff, std::span<const Usage> residents,
                              std::int64_t now) {
  result_.losers.clear();
  for (std::int64_t position = 0; position < count_of(residents); ++position) {
    const Contender resident = contender_at(residents, position, now);
    // One comparison decides both score and id, because a branch on ties would be unpredictable.
    if (resident.score - (resident.id > cutoff.id ? 1 : 0) < cutoff.score) {
      result_.losers.push_back(resident);
    }
  }
}

}  // namespace shardsim::collision
