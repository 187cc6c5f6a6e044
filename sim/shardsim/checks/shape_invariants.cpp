// Proves that lengths, offsets, values, weights and strides agree with each other in the batch and
// on arrival, that outputs and gradients have one vector per sample (or id) of the table's width,
// and that a state report lists the rank's own shards, with whole rows that lie inside them.
//
// It leaves out what the values are. It is also what makes every other check's indexing safe.
#include <fmt/core.h>

#include <algorithm>

#include "shardsim/checks/checks.h"

namespace shardsim::sim::checks {
namespace {

std::optional<Malformed> wrong_count(std::string_view what, std::int64_t count,
                                     std::int64_t expected) {
  if (count == expected) return std::nullopt;
  return Malformed{fmt::format("has {} {}, but should have {}", count, what, expected)};
}

std::optional<Malformed> malformed_bags(std::span<const std::int32_t> lengths,
                                        std::span<const std::int64_t> offsets,
                                        std::int64_t id_count, std::int64_t weight_count) {
  if (auto wrong = wrong_count("offsets", count_of(offsets), count_of(lengths) + 1)) return wrong;
  std::int64_t total = 0;
  for (std::size_t bag = 0; bag < offsets.size(); ++bag) {
    if (offsets[bag] != total) {
      return Malformed{fmt::format("has offset {} for bag {}, but the lengths before it sum to {}",
                                   offsets[bag], bag, total)};
    }
    if (bag == lengths.size()) break;
    if (lengths[bag] < 0) {
      return Malformed{fmt::format("has length {} for bag {}", lengths[bag], bag)};
    }
    total += lengths[bag];
  }
  if (id_count != total) {
    return Malformed{fmt::format("has {} ids, but their lengths sum to {}", id_count, total)};
  }
  return weight_count == 0 ? std::nullopt : wrong_count("weights", weight_count, id_count);
}

std::optional<Malformed> malformed_batch(const BatchReceived& received) {
  const JaggedBatch& batch = received.batch;
  if (auto wrong = wrong_count("strides", count_of(batch.stride_per_key), count_of(batch.keys))) {
    return wrong;
  }
  std::int64_t bag_count = 0;
  for (const std::int64_t stride : batch.stride_per_key) {
    if (stride < 0 || stride > count_of(batch.lengths)) {
      return Malformed{fmt::format("has stride {} for {} lengths", stride, batch.lengths.size())};
    }
    bag_count += stride;
  }
  if (auto wrong = wrong_count("lengths", count_of(batch.lengths), bag_count)) return wrong;
  return malformed_bags(batch.lengths, received.offsets, count_of(batch.values),
                        count_of(batch.weights));
}

std::optional<Malformed> malformed_run(const RankStep& at, const Arrivals& arrivals,
                                       const ArrivedRun& run) {
  if (run.lookup < 0 || run.lookup >= at.tested.lookup_count() || run.source < 0 ||
      run.source >= at.tested.world_size()) {
    return Malformed{
        fmt::format("has a run of lookup {} from rank {}, and one of them does not exist",
                    run.lookup, run.source)};
  }
  const auto problem = [&](const std::string& message) {
    return Malformed{fmt::format("{} from rank {}", message, run.source), -1, run.lookup};
  };
  if (run.bags.begin < 0 || run.bags.end < run.bags.begin ||
      run.bags.end > count_of(arrivals.lengths)) {
    return problem(fmt::format("has {} lengths, but looks in [{}, {}) for the bags",
                               arrivals.lengths.size(), run.bags.begin, run.bags.end));
  }
  const Range ids{arrivals.offsets[run.bags.begin], arrivals.offsets[run.bags.end]};
  if (run.ids != ids) {
    return problem(fmt::format("has ids [{}, {}), but its offsets give [{}, {}), for the bags",
                               run.ids.begin, run.ids.end, ids.begin, ids.end));
  }
  const std::int64_t bag_count =
      at.step.feature(at.tested.lookups[run.lookup], run.source).bag_count();
  if (run.bags.size() == bag_count) return std::nullopt;
  return problem(fmt::format("has {} bags instead of the {}", run.bags.size(), bag_count));
}

std::optional<Malformed> malformed_arrivals(const RankStep& at, const Arrivals& arrivals) {
  const std::int64_t id_count = count_of(arrivals.ids);
  if (auto wrong = malformed_bags(arrivals.lengths, arrivals.offsets, id_count,
                                  count_of(arrivals.weights))) {
    return wrong;
  }
  if (auto wrong = wrong_count("rows", count_of(arrivals.rows), id_count)) return wrong;
  std::int64_t listed_ids = 0;
  for (const ArrivedRun& run : arrivals.runs) {
    if (auto wrong = malformed_run(at, arrivals, run)) return wrong;
    listed_ids += run.ids.size();
  }
  return wrong_count("ids in its runs", listed_ids, id_count);
}

std::optional<Malformed> malformed_vectors(const RankStep& at,
                                           const std::vector<Vectors>& vectors) {
  if (auto wrong = wrong_count("lookups", count_of(vectors), at.tested.lookup_count())) {
    return wrong;
  }
  for (std::int32_t lookup = 0; lookup < at.tested.lookup_count(); ++lookup) {
    const Vectors& own = vectors[lookup];
    const std::int64_t count = count_of(at.feature(lookup).vector_of);
    const std::int64_t width =
        at.tested.config.tables[at.tested.lookups[lookup].table].embedding_dim;
    if (own.count == count && own.width == width && count_of(own.values) == count * width) continue;
    return Malformed{fmt::format("has {} x {} in {} values, but should have {} x {}", own.count,
                                 own.width, own.values.size(), count, width),
                     -1, lookup};
  }
  return std::nullopt;
}

std::optional<Malformed> malformed_positions(const ModelUnderTest& tested,
                                             const StateReported& state) {
  if (auto wrong = wrong_count("lists of position weights", count_of(state.position_weights),
                               tested.lookup_count())) {
    return wrong;
  }
  for (std::int32_t lookup = 0; lookup < tested.lookup_count(); ++lookup) {
    const auto& processor = tested.config.tables[tested.lookups[lookup].table].feature_processor;
    if (auto wrong = wrong_count("position weights", count_of(state.position_weights[lookup]),
                                 processor ? processor->max_length : 0)) {
      return Malformed{wrong->message, -1, lookup};
    }
  }
  return std::nullopt;
}

bool accept_shape(const RankStep& at, std::string_view what, std::int64_t compared,
                  const std::optional<Malformed>& wrong, CheckResults& results) {
  results.count(Check::ShapeInvariants, compared);
  if (!wrong) return true;
  results.fail(Check::ShapeInvariants, at.site(wrong->lookup),
               fmt::format("in its {}, rank {} {}", what, at.rank, wrong->message));
  return false;
}

}  // namespace

bool check_batch_shape(const RankStep& at, const BatchReceived& received, CheckResults& results) {
  return accept_shape(at, "batch", count_of(received.offsets), malformed_batch(received), results);
}

bool check_arrival_shape(const RankStep& at, const Arrivals& arrivals, CheckResults& results) {
  return accept_shape(at, "arrivals", count_of(arrivals.offsets), malformed_arrivals(at, arrivals),
                      results);
}

bool check_vector_shapes(const RankStep& at, const std::vector<Vectors>& vectors,
                         std::string_view what, CheckResults& results) {
  return accept_shape(at, what, count_of(vectors), malformed_vectors(at, vectors), results);
}

std::optional<Malformed> malformed_rows(const oracle::ShardModel& shard, const RowValues& values) {
  const oracle::RowShape shape = shard.shape();
  const std::int64_t row_count = count_of(values.rows);
  if (auto wrong = wrong_count("weights", count_of(values.weights), row_count * shape.weights)) {
    return wrong;
  }
  if (auto wrong = wrong_count("values of momentum1", count_of(values.momentum1),
                               row_count * shape.momentum1)) {
    return wrong;
  }
  if (auto wrong = wrong_count("values of exp_avg_sq", count_of(values.exp_avg_sq),
                               row_count * shape.exp_avg_sq)) {
    return wrong;
  }
  std::vector<std::int64_t> rows = values.rows;
  std::ranges::sort(rows);
  if (!rows.empty() && (rows.front() < 0 || rows.back() >= shard.rows().size())) {
    return Malformed{fmt::format("has local row {} in a shard of {} rows",
                                 rows.front() < 0 ? rows.front() : rows.back(),
                                 shard.rows().size())};
  }
  const auto repeated = std::ranges::adjacent_find(rows);
  if (repeated == rows.end()) return std::nullopt;
  return Malformed{fmt::format("has local row {} twice", *repeated)};
}

std::optional<Malformed> malformed_state(const ModelUnderTest& tested, Rank rank,
                                         const StateReported& state) {
  const std::vector<Holding>& holdings = tested.holdings[rank];
  if (auto wrong = wrong_count("shards", count_of(state.shards), count_of(holdings))) return wrong;
  const bool must_be_complete =
      state.moment != StateMoment::Updated && state.moment != StateMoment::Synced;
  for (std::size_t place = 0; place < holdings.size(); ++place) {
    const Holding& holding = holdings[place];
    const ShardState& shard = state.shards[place];
    if (shard.table != holding.table || shard.shard != holding.shard) {
      return Malformed{fmt::format("lacks its shard {}", holding.shard), holding.table};
    }
    if (must_be_complete && !shard.complete) {
      return Malformed{fmt::format("has only part of shard {}", holding.shard), holding.table};
    }
    if (auto wrong = malformed_rows(tested.shard(holding), shard.values)) {
      return Malformed{wrong->message, holding.table};
    }
  }
  return malformed_positions(tested, state);
}

}  // namespace shardsim::sim::checks
