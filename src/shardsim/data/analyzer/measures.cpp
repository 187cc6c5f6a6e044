#include "shardsim/data/analyzer/measures.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <tuple>
#include <utility>

#include "shardsim/core/error.h"
#include "shardsim/core/text.h"
#include "shardsim/plan/arithmetic.h"

namespace shardsim::analysis {
namespace {

/// Common ids come early, and so get small numbers. Each is stored as its low 16 bits, and the few
/// that have more are listed again. If they are not few, all ids are stored whole.
struct LargeId {
  std::uint32_t place = 0;
  std::uint32_t id = 0;
};

/// Comes before a column's lists in `Measurements::indexed_bags`: the indices of a new dictionary's
/// ids, a block of the bags' lengths, the ids, and the large ids.
struct StoredColumn {
  std::int64_t sample_count = 0;
  std::int64_t dictionary_size = 0;
  std::int64_t has_lengths = 0;  ///< Most columns have one id in every bag, and need none.
  std::int64_t id_count = 0;
  std::int64_t large_count = 0;
  std::int64_t is_coded = 0;  ///< The ids are places in the last dictionary, and else indices.

  [[nodiscard]] bool has_whole_ids() const { return 4 * large_count > id_count; }
};

template <typename T>
void store(std::span<T> values, Spool& spool) {
  spool.append_bytes({reinterpret_cast<const char*>(values.data()), values.size_bytes()});
}

/// `room` never shrinks, since growing again would fill it with zeros.
template <typename T>
std::span<T> room_for(std::int64_t count, std::vector<T>& room) {
  if (count_of(room) < count) room.resize(count);
  return std::span(room).first(count);
}

template <typename T>
std::span<const T> load(Spool::Reader& spool, std::int64_t count, std::vector<T>& values) {
  spool.read_bytes({reinterpret_cast<char*>(room_for(count, values).data()), count * sizeof(T)});
  return room_for(count, values);
}

/// Adds blocks of samples to tallies, which are whole after `finish`.
class BlockCounter {
 public:
  /// `indexed_bags` may be null.
  BlockCounter(const Job& job, std::vector<FeatureTally>& tallies, Spool* indexed_bags)
      : job_(job), tallies_(tallies), dictionaries_(tallies.size()), indexed_bags_(indexed_bags) {}

  /// Returns each sample's number of ids.
  std::span<const std::int64_t> add(std::int64_t size, const std::vector<Column>& columns) {
    require_size("columns of a block", count_of(columns), count_of(tallies_));
    lengths_.assign(size, std::ranges::count(columns, true, &Column::has_one_id_each));
    for (std::size_t feature = 0; feature < columns.size(); ++feature) {
      const Column& column = columns[feature];
      const std::int64_t longest = add_lengths(column);
      FeatureTally& tally = tallies_[feature];
      tally.id_count += column.offsets.back();
      tally.longest_bag = std::max(tally.longest_bag, longest);
      if (!job_.wants(Metric::IdFrequency) && !job_.wants(Metric::IdRarity)) continue;
      bool is_new = false;
      if (column.dictionary) {
        is_new = count_codes(column, feature);
      } else {
        tally.frequencies.count(counted_ids(column.ids), indices_);
      }
      if (indexed_bags_ != nullptr) store_bags(column, feature, longest, is_new);
    }
    return lengths_;
  }

  void finish() {
    for (std::size_t feature = 0; feature < tallies_.size(); ++feature) add_code_counts(feature);
  }

 private:
  /// A feature's latest dictionary. Its indices and counts are by code.
  struct Dictionary {
    std::shared_ptr<const std::vector<std::int64_t>> ids;
    std::vector<std::uint32_t> indices;
    std::vector<std::uint8_t> counts;  ///< Not yet in the tally. As bytes they stay in the cache.
  };

  /// Returns the longest.
  std::int64_t add_lengths(const Column& column) {
    require_size("offsets of a column", count_of(column.offsets), count_of(lengths_) + 1);
    require_size("ids before a column's first bag", column.offsets.front(), 0);
    require_size("ids of a column", count_of(column.ids) + count_of(column.codes),
                 column.offsets.back());
    if (column.has_one_id_each) return 1;
    std::int64_t longest = 0;
    bag_lengths_.resize(lengths_.size());
    for (std::size_t i = 0; i < lengths_.size(); ++i) {
      const std::int64_t length = column.offsets[i + 1] - column.offsets[i];
      bag_lengths_[i] = length;
      lengths_[i] += length;
      longest = std::max(longest, length);
    }
    return longest;
  }

  std::span<const std::int64_t> counted_ids(std::span<const std::int64_t> ids) {
    if (job_.num_embeddings == 0) return ids;
    rows_.resize(ids.size());
    std::ranges::transform(ids, rows_.begin(),
                           [&](std::int64_t id) { return row_of_id(id, job_.num_embeddings); });
    return rows_;
  }

  /// Returns whether the dictionary is new.
  bool count_codes(const Column& column, std::size_t feature) {
    Dictionary& own = dictionaries_[feature];
    IdCounts& frequencies = tallies_[feature].frequencies;
    const bool is_new = own.ids != column.dictionary;
    if (is_new) {
      add_code_counts(feature);
      own.ids = column.dictionary;
      frequencies.index(counted_ids(*own.ids), own.indices);
      own.counts.assign(own.indices.size(), 0);
    }
    const std::span<std::uint8_t> counts = own.counts;
#pragma GCC unroll 4
    for (const std::uint32_t code : column.codes) {
      if (++counts[code] == 0) frequencies.add_by_index(own.indices[code], UINT8_MAX + 1);
    }
    return is_new;
  }

  void add_code_counts(std::size_t feature) {
    const Dictionary& own = dictionaries_[feature];
    for (std::size_t code = 0; code < own.counts.size(); ++code)
      tallies_[feature].frequencies.add_by_index(own.indices[code], own.counts[code]);
  }

  void store_bags(const Column& column, std::size_t feature, std::int64_t longest, bool is_new) {
    const std::span<const std::uint32_t> ids = column.dictionary ? column.codes : indices_;
    const std::span<const std::uint32_t> dictionary = dictionaries_[feature].indices;
    SHARDSIM_ASSERT(ids.size() <= UINT32_MAX);
    const std::span<std::uint16_t> small = room_for(count_of(ids), small_ids_);
#pragma omp simd
    for (std::size_t i = 0; i < ids.size(); ++i) small[i] = ids[i];
    const std::span<LargeId> large = room_for(count_of(ids), large_ids_);
    std::int64_t large_count = 0;
    if (!column.dictionary || dictionary.size() > UINT16_MAX) {
      // Each is written and few are kept, because a branch would mispredict.
#pragma GCC unroll 4
      for (std::size_t place = 0; place < ids.size(); ++place) {
        large[large_count].place = place;
        large_count += ids[place] > UINT16_MAX ? 1 : 0;
      }
    }
    for (LargeId& each : large.first(large_count)) each.id = ids[each.place];
    const bool has_one_id_each = longest == 1 && ids.size() == lengths_.size();
    const StoredColumn stored{.sample_count = count_of(lengths_),
                              .dictionary_size = is_new ? count_of(dictionary) : 0,
                              .has_lengths = has_one_id_each ? 0 : 1,
                              .id_count = count_of(ids),
                              .large_count = large_count,
                              .is_coded = column.dictionary ? 1 : 0};
    store(std::span(&stored, 1), *indexed_bags_);
    store(dictionary.first(stored.dictionary_size), *indexed_bags_);
    if (!has_one_id_each) indexed_bags_->append(bag_lengths_);
    if (stored.has_whole_ids()) return store(ids, *indexed_bags_);
    store(small, *indexed_bags_);
    store(large.first(large_count), *indexed_bags_);
  }

  const Job& job_;
  std::vector<FeatureTally>& tallies_;
  std::vector<Dictionary> dictionaries_;
  Spool* indexed_bags_;
  std::vector<std::int64_t> lengths_;
  std::vector<std::int64_t> bag_lengths_;  ///< Of the last column that has bags.
  std::vector<std::int64_t> rows_;
  std::vector<std::uint32_t> indices_;
  std::vector<std::uint16_t> small_ids_;
  std::vector<LargeId> large_ids_;
};

// Each id is rounded on its own, so that the order of a bag cannot change the sum. None exceeds
// 100 × 63.
std::vector<std::int16_t> rarities_of(const FeatureTally& tally) {
  std::vector<std::int16_t> rarities;
  rarities.reserve(tally.frequencies.size());
  for (const IdCount& entry : tally.frequencies.by_index()) {
    // A dictionary may list an id that no sample has.
    const double ratio = static_cast<double>(std::max<std::int64_t>(tally.id_count, 1)) /
                         static_cast<double>(std::max<std::int64_t>(entry.count, 1));
    rarities.push_back(static_cast<std::int16_t>(std::llround(100 * std::log2(ratio))));
  }
  return rarities;
}

/// Reads one feature's columns back from `Measurements::indexed_bags`.
class RarityAdder {
 public:
  /// What the features take turns to use.
  struct Buffers {
    std::vector<StoredColumn> stored;
    std::vector<std::uint32_t> indices;
    std::vector<std::uint16_t> small_ids;
    std::vector<LargeId> large_ids;
    std::vector<std::int16_t> rarities;
    std::vector<std::int64_t> running;
  };

  explicit RarityAdder(const FeatureTally& whole) : by_index_(rarities_of(whole)) {}

  void add_next(Spool::Reader& bags, Buffers& buffers, std::vector<std::int64_t>& sums) {
    const StoredColumn stored = load(bags, 1, buffers.stored).front();
    sums.resize(stored.sample_count);
    if (stored.dictionary_size > 0) by_code_.clear();
    for (const std::uint32_t index : load(bags, stored.dictionary_size, buffers.indices))
      by_code_.push_back(by_index_[index]);
    const std::span<const std::int16_t> by_id = stored.is_coded != 0 ? by_code_ : by_index_;
    const auto lengths =
        stored.has_lengths != 0 ? bags.next_block() : std::span<const std::int64_t>();
    const std::span<std::int16_t> rarities = room_for(stored.id_count, buffers.rarities);
    const auto look_up = [=, count = stored.id_count](auto ids) {
#pragma GCC unroll 8
      for (std::int64_t i = 0; i < count; ++i) rarities[i] = by_id[ids[i]];
    };
    if (stored.has_whole_ids()) {
      look_up(load(bags, stored.id_count, buffers.indices));
    } else {
      look_up(load(bags, stored.id_count, buffers.small_ids));
      for (const LargeId& large : load(bags, stored.large_count, buffers.large_ids))
        rarities[large.place] = by_id[large.id];
    }
    if (lengths.empty()) {
#pragma omp simd
      for (std::size_t i = 0; i < rarities.size(); ++i) sums[i] += rarities[i];
      return;
    }
    // Differences of a running sum, because a loop for each bag would mispredict its end.
    const std::span<std::int64_t> running = room_for(stored.id_count + 1, buffers.running);
    std::int64_t sum = 0;
#pragma GCC unroll 8
    for (std::size_t i = 0; i < rarities.size(); ++i) running[i + 1] = sum += rarities[i];
    std::int64_t begin = 0;
    for (std::size_t i = 0; i < lengths.size(); ++i) {
      const std::int64_t end = begin + lengths[i];
      sums[i] += running[end] - running[begin];
      begin = end;
    }
  }

 private:
  std::vector<std::int16_t> by_index_;
  std::vector<std::int16_t> by_code_;
};

// The bags are most of what an analysis writes, and the kernel takes large pieces more cheaply.
Workspace with_larger_writes(Workspace workspace) {
  workspace.batch_size *= 8;
  return workspace;
}

}  // namespace

std::string name_of_metric(Metric metric) {
  return std::string(kMetricNames[static_cast<std::size_t>(metric)]);
}

Metric metric_named(std::string_view name) {
  const auto* const found = std::ranges::find(kMetricNames, name);
  if (found != kMetricNames.end()) return static_cast<Metric>(found - kMetricNames.begin());
  throw InputError("unknown metric " + excerpt(name), "Choose seqlen, id_rarity or id_frequency.");
}

Range split_evenly(std::int64_t sample_count, Worker worker) {
  return {share_of(sample_count, worker.id, worker.count),
          share_of(sample_count, worker.id + 1, worker.count)};
}

bool Job::wants(Metric metric) const { return std::ranges::find(metrics, metric) != metrics.end(); }

void MetricValues::add(std::span<const std::int64_t> more) {
  values.append(more);
  // Copies, because the members could be among `more` for all that the compiler knows.
  auto [low, high] = std::pair(least, most);
  for (const std::int64_t value : more) {
    low = std::min(low, value);
    high = std::max(high, value);
  }
  std::tie(least, most) = std::pair(low, high);
}

Measurements::Measurements(const Job& job)
    : tallies(job.samples->feature_names().size()),
      indexed_bags(with_larger_writes(job.workspace)) {
  for (const Metric metric : {Metric::Seqlen, Metric::IdRarity}) {
    if (job.wants(metric)) metrics.push_back({metric, Spool(job.workspace)});
  }
}

void require_samples(std::int64_t sample_count) {
  if (sample_count == 0) throw InputError("there are no samples", "Give data with rows.");
}

Job checked_job(const Job& job, const std::string& role) {
  SHARDSIM_ASSERT(job.samples != nullptr && job.workspace.batch_size > 0);
  if (job.workspace.directory.empty()) throw InputError("no folder was named", "Name one.");
  if (job.metrics.empty()) throw InputError("no metric was chosen", "Choose at least one.");
  require_samples(job.samples->size());
  if (job.samples->feature_names().empty()) throw InputError("there are no features", "Give one.");
  if (job.num_embeddings < 0 || job.num_embeddings > std::numeric_limits<std::int32_t>::max()) {
    throw InputError(fmt::format("an item cannot list {} rows", job.num_embeddings),
                     "Leave num_embeddings out, to list only the ids that occur.");
  }
  Job own = job;
  own.workspace.owner += "." + role;
  return own;
}

const char* unit_of(const Job& job) {
  return job.samples->is_split_by_file() ? "files" : "samples";
}

std::string listed_features(const Job& job) {
  std::string features;
  for (const std::string& name : job.samples->feature_names()) {
    features += fmt::format("{}{:?}", features.empty() ? "" : ",", name);
  }
  return features;
}

Range take_share(const Job& job, Worker worker) {
  if (worker.id < 0 || worker.id >= worker.count) {
    throw InputError(fmt::format("there is no worker {} among {}", worker.id, worker.count),
                     "Workers are numbered from 0.");
  }
  const Range share = job.split(job.samples->size(), worker);
  if (job.on_share) job.on_share(share);
  if (share.begin < 0 || share.end < share.begin || share.end > job.samples->size()) {
    throw ShapeError(fmt::format("worker {} was given samples [{}, {}) of {}", worker.id,
                                 share.begin, share.end, job.samples->size()));
  }
  return share;
}

Measurements measure_share(const Job& job, Range share) {
  Measurements own(job);
  BlockCounter counter(job, own.tallies, job.wants(Metric::IdRarity) ? &own.indexed_bags : nullptr);
  own.note = job.samples->visit_blocks(share, [&](std::int64_t size, const auto& columns) {
    const std::span<const std::int64_t> lengths = counter.add(size, columns);
    if (job.wants(Metric::Seqlen)) own.metrics.front().add(lengths);
    own.sample_count += size;
    if (job.on_progress) job.on_progress("reading", own.sample_count);
  });
  counter.finish();
  if (!job.samples->is_split_by_file()) {
    require_size("samples read of a share", own.sample_count, share.size());
  }
  if (job.on_share_read) job.on_share_read(own.sample_count, own.note);
  return own;
}

void tally_share(const Job& job, Range share, std::vector<FeatureTally>& tallies) {
  if (share.size() == 0) return;
  BlockCounter counter(job, tallies, nullptr);
  std::int64_t reached = 0;
  job.samples->visit_blocks(share, [&](std::int64_t size, const auto& columns) {
    counter.add(size, columns);
    reached += size;
    if (job.on_progress) job.on_progress("counting ids", reached);
  });
  counter.finish();
}

void measure_rarity(const Job& job, const std::vector<FeatureTally>& whole, Measurements& own) {
  std::vector<RarityAdder> features(whole.begin(), whole.end());
  RarityAdder::Buffers buffers;
  std::vector<std::int64_t> sums;
  std::int64_t reached = 0;
  for (Spool::Reader bags = own.indexed_bags.read(); !bags.at_end(); sums.clear()) {
    for (RarityAdder& feature : features) feature.add_next(bags, buffers, sums);
    own.metrics.back().add(sums);
    reached += count_of(sums);
    if (job.on_progress) job.on_progress("measuring", reached);
  }
  own.indexed_bags = Spool(job.workspace);
}

}  // namespace shardsim::analysis
