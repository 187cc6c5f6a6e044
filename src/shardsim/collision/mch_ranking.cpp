#include "shardsim/collision/mch_ranking.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <limits>
#include <numeric>

#include "shardsim/core/tuning.h"

namespace shardsim::collision {
namespace {

/// Of residents. One comparison decides both score and id, because a branch on ties would be
/// unpredictable.
bool is_worse(const Contender& resident, const Contender& cutoff) {
  return resident.score - (resident.id > cutoff.id ? 1 : 0) < cutoff.score;
}

/// Hands `keep`, in order, those of the `count` numbers from `number_at` for which `is_kept` holds,
/// without a branch on each.
template <typename NumberAt, typename IsKept, typename Keep>
void sift(std::int64_t count, NumberAt number_at, IsKept is_kept, Keep keep) {
  constexpr std::int64_t kAtOnce = 128;
  std::array<std::int64_t, kAtOnce> kept;
  for (std::int64_t first = 0; first < count; first += kAtOnce) {
    std::size_t kept_count = 0;
    for (std::int64_t i = first; i < std::min(first + kAtOnce, count); ++i) {
      const std::int64_t number = number_at(i);
      kept[kept_count] = number;
      kept_count += is_kept(number) ? 1 : 0;
    }
    for (const std::int64_t number : std::span(kept).first(kept_count)) keep(number);
  }
}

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

}  // namespace

/// A radix sort from the most significant digit of the key's actual range. Most contenders tie on
/// all but their ids, where a comparison sort would mispredict half of its branches.
template <int Key>
void ContenderSorter::radix_sort(std::span<Contender> items, std::size_t needed) {
  const auto few_items = static_cast<std::size_t>(tuning().mch_insertion_sort_ids);
  constexpr int kMostDigitBits = 14;
  if (items.size() <= few_items) return insertion_sort(items);

  std::int64_t least = sort_key<Key>(items.front());
  std::int64_t most = least;
  for (const Contender& item : items) {
    least = std::min(least, sort_key<Key>(item));
    most = std::max(most, sort_key<Key>(item));
  }
  if (least == most) {
    if constexpr (Key + 1 < kKeyCount) radix_sort<Key + 1>(items, needed);
    return;
  }
  const auto offset = [&](std::int64_t key) {
    return static_cast<std::uint64_t>(key) - static_cast<std::uint64_t>(least);
  };
  const int digit_bits = std::min(static_cast<int>(std::bit_width(items.size())), kMostDigitBits);
  const int shift = std::max(static_cast<int>(std::bit_width(offset(most))) - digit_bits, 0);
  const auto digit = [&](const Contender& item) { return offset(sort_key<Key>(item)) >> shift; };

  const std::size_t first = cursors_.size();
  const std::size_t digit_count = (offset(most) >> shift) + 1;
  cursors_.resize(first + digit_count);
  std::size_t* const cursors = &cursors_[first];
  for (const Contender& item : items) ++cursors[digit(item)];
  std::exclusive_scan(cursors, cursors + digit_count, cursors, std::size_t{0});
  for (const Contender& item : items) scratch_[cursors[digit(item)]++] = item;
  std::copy_n(scratch_.begin(), items.size(), items.begin());

  // Short groups are left for one pass of insertion, which moves nothing out of its group.
  std::size_t unsorted = 0;
  std::size_t begin = 0;
  for (std::size_t at = first; at < first + digit_count && begin < needed; ++at) {
    const std::size_t end = cursors_[at];
    if (end - begin > few_items) {
      insertion_sort(items.subspan(unsorted, begin - unsorted));
      radix_sort<Key>(items.subspan(begin, end - begin), needed - begin);
      unsorted = end;
    }
    begin = end;
  }
  insertion_sort(items.subspan(unsorted, begin - unsorted));
  cursors_.resize(first);
}

void ContenderSorter::keep_best(std::vector<Contender>& contenders, std::int64_t count) {
  if (scratch_.size() < contenders.size()) scratch_.resize(contenders.size());
  const std::size_t kept = std::min(contenders.size(), static_cast<std::size_t>(count));
  if (kept > 0) radix_sort<0>(contenders, kept);
  contenders.resize(kept);
}

float Scorer::uncached_decay(std::int64_t age) {
  const auto decay_at = [&](std::int64_t steps) {
    const auto base = static_cast<double>(steps);
    return static_cast<float>(exponent_ == 1 ? base : std::pow(base, double{exponent_}));
  };
  if (age >= tuning().mch_cached_ages) return decay_at(age);
  while (count_of(decays_) <= age) decays_.push_back(decay_at(count_of(decays_)));
  return decays_[age];
}

const RoundResult& Ranking::decide(std::span<const Usage> residents, std::int64_t free_count,
                                   std::int64_t now) {
  residents_ = residents;
  free_count_ = free_count;
  now_ = now;
  std::vector<Contender>& winners = result_.winners;
  std::vector<Contender>& losers = result_.losers;
  winners.swap(candidates_);
  candidates_.clear();
  losers.clear();
  if (count_of(winners) > free_count) list_endangered();
  sorter_.sort(losers);

  std::int64_t to_beat = std::numeric_limits<std::int64_t>::max();
  if (!losers.empty()) to_beat = losers.back().score;
  if (free_count > 0) to_beat = scorer_.score(0, 0, now);
  std::erase_if(winners, [&](const Contender& candidate) { return candidate.score <= to_beat; });
  sorter_.keep_best(winners, free_count + count_of(losers));

  const std::int64_t filled = std::min(free_count, count_of(winners));
  const std::int64_t duels = count_of(winners) - filled;
  std::int64_t beaten = 0;
  while (beaten < duels && winners[filled + beaten].score > losers.rbegin()[beaten].score) ++beaten;
  losers.erase(losers.begin(), losers.end() - beaten);
  winners.resize(filled + beaten);
  return result_;
}

/// The candidates who beat the cutoff and find no free slot.
std::int64_t Ranking::challenger_count(const Contender& cutoff) const {
  std::int64_t count = -free_count_;
  for (const Contender& other : result_.winners) count += other.score > cutoff.score ? 1 : 0;
  return count;
}

/// Lists as losers the residents below a cutoff. That is enough if there are as many of them as the
/// cutoff has challengers. A sample of the residents gives a cutoff that nearly always is, so that
/// they are read once and few are sorted.
void Ranking::list_endangered() {
  if (now_ <= watch_.until && list_from_watch()) return;
  watch_.until = -1;
  std::int64_t cutoff = draw_sample(false);
  if (start_watch(cutoff)) {
    if (list_from_watch()) return;
    watch_.until = -1;
    cutoff = draw_sample(false);
  }
  for (; cutoff < count_of(sample_); cutoff = 2 * cutoff + 1) {
    if (list_enough(sample_[cutoff], false)) return;
  }
  static_cast<void>(list_enough({.score = std::numeric_limits<std::int64_t>::max()}, false));
}

bool Ranking::list_from_watch() {
  for (std::int64_t cutoff = draw_sample(true);
       cutoff < count_of(sample_) && is_worse(sample_[cutoff], watch_.bound);
       cutoff = 2 * cutoff + 1) {
    if (list_enough(sample_[cutoff], true)) return true;
  }
  return list_enough(watch_.bound, true);
}

/// Returns the first place in the sample that is likely to be a high enough cutoff.
std::int64_t Ranking::draw_sample(bool of_watched) {
  const std::int64_t sample_size = tuning().mch_sample_size;
  const std::int64_t stride =
      (of_watched ? count_of(watch_.positions) : count_of(residents_)) / sample_size;
  sample_.clear();
  for (std::int64_t i = 0; stride > 1 && i < sample_size; ++i) {
    sample_.push_back(contender_at(of_watched ? watch_.positions[i * stride] : i * stride, now_));
  }
  sorter_.sort(sample_);
  std::ranges::reverse(sample_);

  // About i × stride residents are below sample i, give or take sqrt(i) × stride.
  const auto margin = static_cast<double>(tuning().mch_cutoff_margin);
  const auto too_low = [&](const Contender& cutoff) {
    const auto below = static_cast<double>(&cutoff - sample_.data());
    return std::max(below - margin * std::sqrt(below), 0.0) * static_cast<double>(stride) <
           static_cast<double>(challenger_count(cutoff));
  };
  // Each try reads all the candidates, and where they are that many the last usually settles it.
  if (count_of(result_.winners) > count_of(residents_) && !sample_.empty() &&
      too_low(sample_.back())) {
    return count_of(sample_);
  }
  return std::ranges::partition_point(sample_, too_low) - sample_.begin();
}

/// Reads all the residents once for several rounds, if so few are evicted that this pays.
bool Ranking::start_watch(std::int64_t first_cutoff) {
  constexpr std::int64_t kHighestCutoff = 32;
  const std::int64_t last = count_of(sample_) - 1;
  if (free_count_ > 0 || count_of(residents_) < tuning().mch_watched_residents ||
      first_cutoff > std::min(kHighestCutoff, last)) {
    return false;
  }
  // Watching w of n residents costs w each round, and n again once w / evictions rounds have used
  // them up. The sum is least where w is the geometric mean of n and the evictions.
  const double evicted_share = static_cast<double>(challenger_count(sample_[first_cutoff])) /
                               static_cast<double>(residents_.size());
  const std::int64_t watched_count =
      first_cutoff + 2 +
      std::lround(static_cast<double>(sample_.size()) * std::sqrt(std::min(evicted_share, 0.25)));
  // Where scores age, later rounds' losers sink below today's cutoff. Otherwise the cutoff rises.
  watch_.bound = sample_[std::min(scorer_.ages() ? first_cutoff + 2 : watched_count, last)];
  const auto is_watched = [&](std::int64_t position, std::int64_t until) {
    return is_worse(contender_at(position, until), watch_.bound);
  };
  for (std::int64_t steps = interval_; steps <= tuning().mch_longest_watch;
       steps += std::max(interval_, steps / 4)) {
    const std::int64_t count = std::ranges::count_if(
        sample_, [&](const Contender& each) { return is_watched(each.position, now_ + steps); });
    if (count > watched_count) break;
    watch_.until = now_ + steps;
  }
  if (watch_.until < now_) return false;
  watch_.positions.clear();
  sift(
      count_of(residents_), std::identity(),
      [&, until = watch_.until](std::int64_t position) { return is_watched(position, until); },
      [&](std::int64_t position) { watch_.positions.push_back(position); });
  return true;
}

bool Ranking::list_enough(const Contender& cutoff, bool of_watched) {
  constexpr std::int64_t kAhead = 32;
  std::vector<Contender>& losers = result_.losers;
  losers.clear();
  const auto is_loser = [&](std::int64_t position) {
    return is_worse(contender_at(position, now_), cutoff);
  };
  const auto add_loser = [&](std::int64_t position) {
    losers.emplace_back() = contender_at(position, now_);
  };
  if (of_watched) {
    std::vector<std::int64_t>& watched = watch_.positions;
    const auto position_at = [&, last = count_of(watched) - 1](std::int64_t i) {
      __builtin_prefetch(&residents_[watched[std::min(i + kAhead, last)]]);
      return watched[i];
    };
    // Those who have been seen or replaced since are safe, and leave the watch.
    std::size_t left = 0;
    sift(
        count_of(watched), position_at,
        [&](std::int64_t position) {
          watched[left] = position;
          left += is_worse(contender_at(position, watch_.until), watch_.bound) ? 1 : 0;
          return is_loser(position);
        },
        add_loser);
    watched.resize(left);
  } else {
    sift(count_of(residents_), std::identity(), is_loser, add_loser);
  }
  // In a full shard whose scores do not age, the least one never falls.
  if (free_count_ == 0 && !scorer_.ages()) {
    hopeless_score_ =
        losers.empty() ? cutoff.score : std::ranges::min(losers, {}, &Contender::score).score;
  }
  return count_of(losers) >= challenger_count(cutoff);
}

}  // namespace shardsim::collision
