#include "shardsim/data/analyzer/exchange.h"

#include <algorithm>
#include <bit>

#include "shardsim/comm/tensor_collectives.h"
#include "shardsim/core/random.h"
#include "shardsim/plan/arithmetic.h"

// Sample sort: the ranks pool a sample of their records and cut it into equal parts, one a rank.
// The cuts are the splitters. Each record goes to the rank between whose splitters it falls, which
// sorts what it gets. A splitter is a value and a sample's number, so the ranks stay balanced even
// when all values are equal.
//
// A rank's samples arrive in order, but mixed with those of other ranks. So the key that is sorted
// is the value followed by the sender's rank, and a stable sort does the rest.
namespace shardsim::analysis {
namespace {

using Numbers = std::vector<std::int64_t>;

Numbers next_records(std::int64_t count, std::int64_t width, const Exchange::RecordSource& next) {
  Numbers numbers = next(count);
  require_size("numbers of the records", count_of(numbers), count * width);
  return numbers;
}

}  // namespace

void Exchange::barrier(const char* label) {
  world_.enqueue(stream_, {.kind = CollectiveKind::Barrier, .label = label});
  stream_.synchronize();
}

std::vector<Numbers> Exchange::gather(const char* label, const Numbers& own) {
  return gather_from_all(stream_, world_, {label}, own);
}

std::vector<std::string> Exchange::gather_text(const char* label, const std::string& own) {
  std::vector<std::string> texts;
  for (const std::vector<char>& text :
       gather_from_all(stream_, world_, {label}, std::vector(own.begin(), own.end()))) {
    texts.emplace_back(text.begin(), text.end());
  }
  return texts;
}

void Exchange::send_in_order(const char* label, std::int64_t record_count, std::int64_t width,
                             const RecordSource& next, const BatchSink& sink) {
  const std::vector<Numbers> counts = gather(label, {record_count});
  for (Rank sender = 0; sender < world_.size(); ++sender) {
    for (std::int64_t left = counts[sender].front(); left > 0; left -= batch_size_) {
      const std::int64_t count = std::min(left, batch_size_);
      const Numbers sent = next_records(sender == world_.rank() ? count : 0, width, next);
      if (sender == 0) {
        if (is_first()) sink(sent);
        continue;
      }
      Splits splits;
      add_segment(splits.send, 0, -1, count_of(sent));
      if (is_first()) add_segment(splits.receive, sender, -1, count * width);
      const Numbers received = download(
          stream_, all_to_all(stream_, world_, {label}, upload(stream_, sent, label), splits));
      if (is_first()) sink(received);
    }
  }
}

void Exchange::broadcast(const char* label, std::int64_t record_count, std::int64_t width,
                         const RecordSource& next, const BatchSink& sink) {
  for (std::int64_t left = gather(label, {record_count})[0][0]; left > 0; left -= batch_size_) {
    const Numbers sent = next_records(is_first() ? std::min(left, batch_size_) : 0, width, next);
    const Numbers received = std::move(gather(label, sent).front());
    if (!is_first()) sink(received);
  }
}

void Exchange::sample_sort(const Spool& values, Range samples, RecordSorter& sorted) {
  Spool::Reader reader = values.read();
  if (world_.size() == 1) {
    while (!reader.at_end())
      sorted.add_numbered(reader.next_block(), samples.begin + sorted.size());
    return;
  }
  const std::vector<Splitter> splitters = choose_splitters(values, samples);
  std::int64_t largest_share = 0;
  for (const Numbers& size : gather("sample sort: sizes", {samples.size()})) {
    largest_share = std::max(largest_share, size.front());
  }
  // Even if every rank sends to the same one, that gets about a batch in a round.
  const std::int64_t per_round = divide_rounding_up(batch_size_, world_.size());
  const int shift = rank_bits();
  for (std::int64_t sent = 0; sent < largest_share; sent += per_round) {
    std::vector<Numbers> outgoing(world_.size());
    for (std::int64_t i = sent; i < std::min(sent + per_round, samples.size()); ++i) {
      const Splitter record = {reader.get(), samples.begin + i};
      Numbers& to_owner = outgoing[std::ranges::upper_bound(splitters, record) - splitters.begin()];
      to_owner.insert(to_owner.end(), {(record.first << shift) + world_.rank(), record.second});
    }
    const Numbers received = send_to_each(outgoing);
    for (std::size_t i = 0; i < received.size(); i += 2) {
      sorted.add(received[i], received[i + 1]);
    }
  }
}

Numbers Exchange::take_sorted(RecordSorter& sorted, std::int64_t count) const {
  Numbers records = sorted.take(count);
  const int shift = rank_bits();
  for (std::size_t i = 0; shift > 0 && i < records.size(); i += 2) records[i] >>= shift;
  return records;
}

int Exchange::rank_bits() const {
  return static_cast<int>(std::bit_width(static_cast<std::uint32_t>(world_.size() - 1)));
}

std::vector<Exchange::Splitter> Exchange::choose_splitters(const Spool& values, Range samples) {
  constexpr std::int64_t kPicksPerRank = 100;
  const std::int64_t pick_count = std::min(kPicksPerRank, samples.size());
  Numbers picks;
  Spool::Reader reader = values.read();
  for (std::int64_t pick = 0, next = 0; pick < pick_count; ++pick) {
    // Anywhere in its stretch, because even steps could fall in with a period of the data.
    const Range stretch{share_of(samples.size(), pick, pick_count),
                        share_of(samples.size(), pick + 1, pick_count)};
    const std::int64_t place = stretch.begin + Random(samples.begin).at(pick).below(stretch.size());
    std::int64_t value = 0;
    for (; next <= place; ++next) value = reader.get();
    picks.insert(picks.end(), {value, samples.begin + place});
  }
  std::vector<Splitter> pool;
  for (const Numbers& theirs : gather("sample sort: picks", picks)) {
    for (std::size_t i = 0; i < theirs.size(); i += 2) pool.emplace_back(theirs[i], theirs[i + 1]);
  }
  std::sort(pool.begin(), pool.end());
  std::vector<Splitter> splitters;
  for (Rank rank = 1; rank < world_.size() && !pool.empty(); ++rank) {
    splitters.push_back(pool[share_of(count_of(pool), rank, world_.size())]);
  }
  return splitters;
}

Numbers Exchange::send_to_each(const std::vector<Numbers>& outgoing) {
  const auto swap = [&](const char* label, const Numbers& sent, const Splits& splits) {
    return download(stream_,
                    all_to_all(stream_, world_, {label}, upload(stream_, sent, label), splits));
  };
  Splits ones;
  Splits splits;
  Numbers counts;
  Numbers joined;
  for (Rank peer = 0; peer < world_.size(); ++peer) {
    add_segment(ones.send, peer, -1, 1);
    add_segment(splits.send, peer, -1, count_of(outgoing[peer]));
    counts.push_back(count_of(outgoing[peer]));
    joined.insert(joined.end(), outgoing[peer].begin(), outgoing[peer].end());
  }
  ones.receive = ones.send;
  counts = swap("sample sort: counts", counts, ones);
  for (Rank peer = 0; peer < world_.size(); ++peer) {
    add_segment(splits.receive, peer, -1, counts[peer]);
  }
  return swap("sample sort: records", joined, splits);
}

}  // namespace shardsim::analysis
