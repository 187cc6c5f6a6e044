// Proves that every id reaches the one row shard that owns it, in each column block, in its own bag
// and order, with its own weight or position, and is looked up at the right local row: under
// managed collision, the row that the oracle's own table gives it. It also counts replaced ids.
//
// It leaves out the order of runs within an exchange, and which exchange brings a run.
#include <fmt/core.h>

#include <algorithm>

#include "shardsim/checks/checks.h"

namespace shardsim::sim::checks {
namespace {

/// One run against the ids that its source should have sent.
class RunRouting {
 public:
  RunRouting(const RankStep& at, const Holding& holding, const Arrivals& arrivals,
             const ArrivedRun& run, CheckResults& results)
      : tested_(at.tested),
        table_(at.tested.config.tables[holding.table]),
        routed_(at.step.feature(at.tested.lookups[run.lookup], run.source)),
        places_(routed_.sent_to(holding.key.row_shard)),
        first_row_(table_.managed_collision ? 0 : at.tested.shard(holding).rows().begin),
        arrivals_(arrivals),
        run_(run),
        site_{.step = at.step.number(), .rank = at.rank, .peer = run.source, .lookup = run.lookup},
        results_(results) {}

  void check() {
    results_.count(Check::IdRouting, count_of(places_));
    results_.count(Check::LosslessIntegers, count_of(places_));
    std::int64_t bag = run_.bags.begin;
    for (std::int64_t index = 0; index < std::max(count_of(places_), run_.ids.size()); ++index) {
      if (index == run_.ids.size()) return report_missing(routed_.sent[places_[index]]);
      const std::int64_t arrived = run_.ids.begin + index;
      while (arrivals_.offsets[bag + 1] <= arrived) ++bag;
      const std::int64_t own_bag = bag - run_.bags.begin;
      if (index == count_of(places_)) return report_stranger(arrived, own_bag);
      const oracle::SentId& sent = routed_.sent[places_[index]];
      if (sent.bag < own_bag) return report_missing(sent);
      if (sent.bag > own_bag) return report_stranger(arrived, own_bag);
      if (!is_right_id(sent, arrived) || !is_right_weight(sent, arrived)) return;
    }
  }

 private:
  void fail(const std::string& message) {
    results_.fail(Check::IdRouting, site_,
                  fmt::format("shard {} on rank {} {}", run_.shard, site_.rank, message));
  }

  [[nodiscard]] std::string origin_of(const oracle::SentId& sent) const {
    return fmt::format("id {} (rank {}, bag {}, position {})", sent.id, run_.source, sent.bag,
                       sent.position);
  }

  void report_missing(const oracle::SentId& sent) {
    fail(fmt::format("owns {}, but did not get it there", origin_of(sent)));
    check_wide_routing(tested_, site_, results_);
  }

  void report_stranger(std::int64_t arrived, std::int64_t bag) {
    fail(fmt::format("got {} {} in bag {} of rank {}, which has no further id for it",
                     table_.managed_collision ? "id" : "local row", arrivals_.ids[arrived], bag,
                     run_.source));
    check_wide_routing(tested_, site_, results_);
  }

  bool is_right_id(const oracle::SentId& sent, std::int64_t arrived) {
    const std::int64_t id = sent.id - first_row_;
    if (arrivals_.ids[arrived] != id) {
      fail(fmt::format("got {} for {}, but should get {}", arrivals_.ids[arrived], origin_of(sent),
                       id));
      check_narrowing(site_, id, arrivals_.ids[arrived], results_);
      check_wide_routing(tested_, site_, results_);
      return false;
    }
    if (arrivals_.rows[arrived] == sent.row) return true;
    fail(fmt::format("looks {} up at local row {}, but should at {}", origin_of(sent),
                     arrivals_.rows[arrived], sent.row));
    if (sent.row != kNoRow) check_narrowing(site_, sent.row, arrivals_.rows[arrived], results_);
    return false;
  }

  bool is_right_weight(const oracle::SentId& sent, std::int64_t arrived) {
    const bool positional = table_.feature_processor.has_value();
    if (!routed_.pooled || (!table_.weighted && !positional)) return true;
    const float expected = positional ? static_cast<float>(sent.position) : sent.weight;
    const float observed = arrivals_.weights.empty() ? 1.0F : arrivals_.weights[arrived];
    if (observed == expected) return true;
    fail(fmt::format("got {} {} for {}, but should get {}", positional ? "position" : "weight",
                     observed, origin_of(sent), expected));
    return false;
  }

  const ModelUnderTest& tested_;
  const TableConfig& table_;
  const oracle::RoutedFeature& routed_;
  std::span<const std::int32_t> places_;
  std::int64_t first_row_;
  const Arrivals& arrivals_;
  const ArrivedRun& run_;
  Site site_;
  CheckResults& results_;
};

/// The runs that one rank should get: one for each of its shards, their lookups and the sources
/// that have ids for it. It may get those of the other sources too.
class ExpectedRuns {
 public:
  explicit ExpectedRuns(const RankStep& at) : at_(at), holdings_(at.tested.holdings[at.rank]) {
    for (const Holding& holding : holdings_) {
      const std::int64_t feature_count = count_of(at.step.tables[holding.table].features);
      arrived_.emplace_back(feature_count * at.tested.world_size());
    }
  }

  /// Null if the run is none of them, or has arrived already.
  const Holding* claim(const ArrivedRun& run) {
    const Lookup& lookup = at_.tested.lookups[run.lookup];
    const auto key_of = [](const Holding& holding) {
      return std::pair(holding.table, holding.shard);
    };
    const std::pair key(lookup.table, run.shard);
    const auto holding = std::ranges::lower_bound(holdings_, key, {}, key_of);
    if (holding == holdings_.end() || key_of(*holding) != key) return nullptr;
    if (!is_source(*holding, run.source)) return nullptr;
    const std::int64_t place =
        std::int64_t{lookup.feature_index} * at_.tested.world_size() + run.source;
    std::vector<bool>& arrived = arrived_[holding - holdings_.begin()];
    if (arrived[place]) return nullptr;
    arrived[place] = true;
    return &*holding;
  }

  void report_missing(CheckResults& results) const {
    const std::int32_t world_size = at_.tested.world_size();
    for (std::size_t held = 0; held < holdings_.size(); ++held) {
      const Holding& holding = holdings_[held];
      for (std::int32_t place = 0; place < count_of(arrived_[held]); ++place) {
        const Rank source = place % world_size;
        if (arrived_[held][place] || !is_source(holding, source)) continue;
        const std::int32_t lookup = at_.tested.first_lookups[holding.table] + place / world_size;
        if (at_.step.feature(at_.tested.lookups[lookup], source)
                .sent_to(holding.key.row_shard)
                .empty())
          continue;
        Site site = at_.site(lookup);
        site.peer = source;
        results.fail(Check::IdRouting, site,
                     fmt::format("shard {} on rank {} got no bags from rank {}", holding.shard,
                                 at_.rank, source));
        break;
      }
    }
  }

 private:
  [[nodiscard]] bool is_source(const Holding& holding, Rank source) const {
    const oracle::TableModel& model = at_.tested.models[holding.table];
    if (model.is_data_parallel()) return source == at_.rank;
    return model.replica_of(source) == holding.key.replica;
  }

  const RankStep& at_;
  const std::vector<Holding>& holdings_;
  std::vector<std::vector<bool>> arrived_;
};

}  // namespace

void check_replaced_ids(const RankStep& at, const BatchReceived& received, CheckResults& results) {
  for (std::int32_t lookup = 0; lookup < at.tested.lookup_count(); ++lookup) {
    const std::int64_t expected = at.feature(lookup).replaced_count;
    const std::int64_t counted =
        lookup < count_of(received.replaced_ids) ? received.replaced_ids[lookup] : 0;
    if (counted == expected) continue;
    results.fail(Check::IdRouting, at.site(lookup),
                 fmt::format("rank {} counts {} replaced ids, but has {} outside the table",
                             at.rank, counted, expected));
  }
}

void check_id_routing(const RankStep& at, std::span<const Arrivals> exchanges,
                      CheckResults& results) {
  ExpectedRuns expected(at);
  for (const Arrivals& arrivals : exchanges) {
    for (const ArrivedRun& run : arrivals.runs) {
      if (const Holding* holding = expected.claim(run)) {
        RunRouting(at, *holding, arrivals, run, results).check();
        continue;
      }
      Site site = at.site(run.lookup);
      site.peer = run.source;
      results.fail(Check::IdRouting, site,
                   fmt::format("rank {} got bags from rank {} for shard {} twice, or wrongly",
                               at.rank, run.source, run.shard));
    }
  }
  expected.report_missing(results);
}

void check_remapped_ids(const RankStep& at, std::int32_t lookup, std::span<const std::int64_t> rows,
                        CheckResults& results) {
  const oracle::RoutedFeature& routed = at.feature(lookup);
  if (rows.size() != routed.kept_ids.size()) {
    return results.fail(Check::ShapeInvariants, at.site(lookup),
                        fmt::format("rank {} has {} remapped ids for {} ids", at.rank, rows.size(),
                                    routed.kept_ids.size()));
  }
  const oracle::TableModel& model = at.tested.models[at.tested.lookups[lookup].table];
  results.count(Check::IdRouting, count_of(rows));
  for (std::int64_t kept = 0; kept < count_of(rows); ++kept) {
    const oracle::SentId& sent = routed.sent[routed.pooled ? kept : routed.vector_of[kept]];
    const std::int64_t first_row = model.geometry().row_shards[sent.row_shard].begin;
    const std::int64_t expected = sent.row == kNoRow ? kNoRow : first_row + sent.row;
    if (rows[kept] == expected) continue;
    return results.fail(
        Check::IdRouting, at.site(lookup),
        fmt::format(
            "rank {} has row {} for its id number {}, which is {}, but the oracle has row {}",
            at.rank, rows[kept], kept, sent.id, expected),
        Element{"remapped", kept, 0, static_cast<double>(expected), static_cast<double>(expected)});
  }
}

}  // namespace shardsim::sim::checks
