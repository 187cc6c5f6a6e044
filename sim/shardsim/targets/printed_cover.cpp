// A printed plan's shards may stand in any order and need not form a grid, so the columns are cut
// at every shard's edges, and each such band is followed down the rows.
#include <fmt/core.h>

#include <algorithm>
#include <set>

#include "shardsim/targets/printed_plan.h"

namespace shardsim::sim::targets {
namespace {

constexpr std::size_t kMostFlawsTold = 8;

struct Flaw {
  Range rows;
  Range columns;
  std::string what;
};

Range span_of(const PrintedShard* shard, int axis) {
  return {shard->tile.offsets[axis], shard->tile.offsets[axis] + shard->tile.sizes[axis]};
}

class FlawList {
 public:
  /// One that goes on from the band before is the same flaw.
  void add(Range rows, Range columns, std::string what) {
    const auto before = std::ranges::find_if(flaws_, [&](const Flaw& flaw) {
      return flaw.rows == rows && flaw.columns.end == columns.begin && flaw.what == what;
    });
    if (before != flaws_.end()) {
      before->columns.end = columns.end;
    } else if (!is_full()) {
      flaws_.push_back({rows, columns, std::move(what)});
    }
  }

  [[nodiscard]] bool is_full() const { return flaws_.size() > kMostFlawsTold; }

  [[nodiscard]] std::vector<std::string> sentences() const {
    std::vector<std::string> sentences;
    sentences.reserve(flaws_.size());
    for (const Flaw& flaw : flaws_) {
      sentences.push_back(fmt::format("rows {} to {}, columns {} to {} are {}", flaw.rows.begin,
                                      flaw.rows.end - 1, flaw.columns.begin, flaw.columns.end - 1,
                                      flaw.what));
    }
    if (is_full()) sentences.back() = "it has more gaps or overlaps";
    return sentences;
  }

 private:
  std::vector<Flaw> flaws_;
};

void follow_band(const PrintedTable& table, std::vector<const PrintedShard*> shards, Range columns,
                 FlawList& flaws) {
  const char* gap = "a gap: no shard holds them";
  std::ranges::stable_sort(shards, {}, [](auto* shard) { return span_of(shard, 0).begin; });
  const PrintedShard* furthest = nullptr;
  std::int64_t end = 0;
  for (const PrintedShard* shard : shards) {
    const Range rows = span_of(shard, 0);
    if (rows.begin > end) flaws.add({end, rows.begin}, columns, gap);
    if (furthest != nullptr && rows.begin < end) {
      flaws.add({rows.begin, std::min(end, rows.end)}, columns,
                fmt::format("an overlap: ranks {} and {} both hold them (lines {} and {})",
                            furthest->tile.rank, shard->tile.rank, furthest->name.line,
                            shard->name.line));
    }
    if (rows.end > end) furthest = shard;
    end = std::max(end, rows.end);
  }
  std::int64_t height = table.global_size ? (*table.global_size)[0] : end;
  if (!table.global_size && shards.empty()) height = span_of(&table.shards.front(), 0).end;
  const bool is_beyond = table.global_size && columns.begin >= (*table.global_size)[1];
  if (is_beyond) height = 0;
  if (end < height) flaws.add({end, height}, columns, gap);
  if (end > height) flaws.add({height, end}, columns, "beyond the size that the statistics give");
}

}  // namespace

std::vector<std::string> gaps_and_overlaps(const PrintedTable& table) {
  std::set<std::int64_t> edges = {0};
  if (table.global_size) edges.insert((*table.global_size)[1]);
  std::vector<const PrintedShard*> waiting;
  for (const PrintedShard& shard : table.shards) {
    if (shard.tile.sizes[0] == 0 || shard.tile.sizes[1] == 0) continue;
    edges.insert({span_of(&shard, 1).begin, span_of(&shard, 1).end});
    waiting.push_back(&shard);
  }
  std::ranges::stable_sort(waiting, {}, [](auto* shard) { return span_of(shard, 1).begin; });
  FlawList flaws;
  std::vector<const PrintedShard*> open;
  auto next = waiting.begin();
  for (auto edge = edges.begin(); std::next(edge) != edges.end() && !flaws.is_full(); ++edge) {
    std::erase_if(open, [&](auto* shard) { return span_of(shard, 1).end <= *edge; });
    for (; next != waiting.end() && span_of(*next, 1).begin == *edge; ++next) open.push_back(*next);
    follow_band(table, open, {*edge, *std::next(edge)}, flaws);
  }
  return flaws.sentences();
}

}  // namespace shardsim::sim::targets
