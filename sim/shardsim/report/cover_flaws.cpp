// The columns are cut at every shard's edges, and each such band is followed down the rows.
#include "shardsim/report/cover_flaws.h"

#include <algorithm>
#include <set>

#include "shardsim/plan/arithmetic.h"

namespace shardsim::sim {
namespace {

Range span_of(const Tile* shard, int axis) {
  return {shard->offsets[axis], saturating_add(shard->offsets[axis], shard->sizes[axis])};
}

class FlawSearch {
 public:
  FlawSearch(std::span<const Tile> shards, std::optional<std::array<std::int64_t, 2>> size)
      : shards_(shards), size_(size) {}

  [[nodiscard]] bool is_full() const { return flaws_.size() > kMostFlawsTold; }
  [[nodiscard]] const std::vector<Flaw>& flaws() const { return flaws_; }

  void follow_band(std::vector<const Tile*> band, Range columns) {
    std::ranges::stable_sort(band, {}, [](auto* shard) { return span_of(shard, 0).begin; });
    const Tile* furthest = nullptr;
    std::int64_t end = 0;
    for (const Tile* shard : band) {
      const Range rows = span_of(shard, 0);
      if (rows.begin > end) add({Flaw::Kind::Gap, {end, rows.begin}, columns});
      if (furthest != nullptr && rows.begin < end) {
        add({Flaw::Kind::Overlap,
             {rows.begin, std::min(end, rows.end)},
             columns,
             {number_of(furthest), number_of(shard)}});
      }
      if (rows.end > end) furthest = shard;
      end = std::max(end, rows.end);
    }
    std::int64_t height = size_ ? (*size_)[0] : end;
    if (!size_ && band.empty()) height = span_of(&shards_.front(), 0).end;
    if (size_ && columns.begin >= (*size_)[1]) height = 0;
    if (end < height) add({Flaw::Kind::Gap, {end, height}, columns});
    if (end > height) add({Flaw::Kind::Beyond, {height, end}, columns});
  }

 private:
  [[nodiscard]] std::size_t number_of(const Tile* shard) const { return shard - shards_.data(); }

  /// One that goes on from the band before is the same flaw.
  void add(const Flaw& flaw) {
    const auto before = std::ranges::find_if(flaws_, [&](const Flaw& known) {
      return known.kind == flaw.kind && known.shards == flaw.shards && known.rows == flaw.rows &&
             known.columns.end == flaw.columns.begin;
    });
    if (before != flaws_.end()) {
      before->columns.end = flaw.columns.end;
    } else if (!is_full()) {
      flaws_.push_back(flaw);
    }
  }

  std::span<const Tile> shards_;
  std::optional<std::array<std::int64_t, 2>> size_;
  std::vector<Flaw> flaws_;
};

}  // namespace

std::vector<Flaw> flaws_of(std::span<const Tile> shards,
                           std::optional<std::array<std::int64_t, 2>> size) {
  std::set<std::int64_t> edges = {0};
  if (size) edges.insert((*size)[1]);
  std::vector<const Tile*> waiting;
  for (const Tile& shard : shards) {
    if (shard.sizes[0] <= 0 || shard.sizes[1] <= 0) continue;
    edges.insert({span_of(&shard, 1).begin, span_of(&shard, 1).end});
    waiting.push_back(&shard);
  }
  std::ranges::stable_sort(waiting, {}, [](auto* shard) { return span_of(shard, 1).begin; });
  FlawSearch search(shards, size);
  std::vector<const Tile*> open;
  auto next = waiting.begin();
  for (auto edge = edges.begin(); std::next(edge) != edges.end() && !search.is_full(); ++edge) {
    std::erase_if(open, [&](auto* shard) { return span_of(shard, 1).end <= *edge; });
    for (; next != waiting.end() && span_of(*next, 1).begin == *edge; ++next) open.push_back(*next);
    search.follow_band(open, {*edge, *std::next(edge)});
  }
  return search.flaws();
}

}  // namespace shardsim::sim
