#include <fmt/core.h>

#include "tools/torchrec/cover_flaws.h"
#include "tools/torchrec/printed_plan.h"

namespace shardsim::sim::targets {
namespace {

std::string harm_of(const Flaw& flaw, const PrintedTable& table) {
  if (flaw.kind == Flaw::Kind::Gap) return "a gap: no shard holds them";
  if (flaw.kind == Flaw::Kind::Beyond) return "beyond the size that the statistics give";
  const PrintedShard& first = table.shards[flaw.shards[0]];
  const PrintedShard& second = table.shards[flaw.shards[1]];
  return fmt::format("an overlap: ranks {} and {} both hold them (lines {} and {})",
                     first.tile.rank, second.tile.rank, first.name.line, second.name.line);
}

}  // namespace

std::vector<std::string> gaps_and_overlaps(const PrintedTable& table) {
  std::vector<Tile> tiles;
  tiles.reserve(table.shards.size());
  for (const PrintedShard& shard : table.shards) tiles.push_back(shard.tile);
  std::vector<std::string> sentences;
  for (const Flaw& flaw : flaws_of(tiles, table.global_size)) {
    sentences.push_back(fmt::format("rows {} to {}, columns {} to {} are {}", flaw.rows.begin,
                                    flaw.rows.end - 1, flaw.columns.begin, flaw.columns.end - 1,
                                    harm_of(flaw, table)));
  }
  if (sentences.size() > kMostFlawsTold) sentences.back() = "it has more gaps or overlaps";
  return sentences;
}

}  // namespace shardsim::sim::targets
