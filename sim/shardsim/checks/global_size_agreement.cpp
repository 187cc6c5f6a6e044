// Proves that the ranks of a sharding group publish one global size and shard list for every
// tensor, that the groups agree on its shapes, that the sizes are the config's, and that each rank
// made storage for just the shards that it is listed for. Ranks that disagree here route one id to
// different owners while every collective still completes, so waiting for a hang would miss it.
//
// It leaves to exact-cover whether the agreed shards tile the tensor.
#include <fmt/core.h>

#include <algorithm>

#include "shardsim/checks/checks.h"
#include "shardsim/checks/layouts.h"
#include "shardsim/core/names.h"

namespace shardsim::sim::checks {
namespace {

std::string describe_size(std::string_view tensor, std::array<std::int64_t, 2> size) {
  if (tensor == kSlotTensor && size[1] == 1) return fmt::format("{} ZCH slots", size[0]);
  return fmt::format("{} x {}", size[0], size[1]);
}

std::string_view describe_type(ShardingType type) {
  return has_name(type) ? name_of(type) : "unknown";
}

class Agreement {
 public:
  Agreement(const ModelUnderTest& tested, const Layouts& layouts, CheckResults& results)
      : tested_(tested), layouts_(layouts), results_(results) {
    for (const TableConfig& table : tested.config.tables) expected_.push_back(tensors_of(table));
  }

  void check() {
    std::vector<Rank> ranks;
    for (Rank rank = 0; rank < tested_.world_size(); ++rank) {
      if (layouts_.of(rank) != nullptr && lists_its_tensors(rank)) ranks.push_back(rank);
    }
    std::vector<Rank> leaders(tested_.replication.replica_count(), -1);
    for (const Rank rank : ranks) {
      Rank& leader = leaders[tested_.replication.replica_of(rank)];
      const Rank peer = leader < 0 ? ranks.front() : leader;
      if (leader < 0) leader = rank;
      for (const PublishedTensor& tensor : layouts_.of(rank)->tensors) {
        const auto has_it = [&](Rank each) {
          return layouts_.of(each)->find(tensor.layout->table, tensor.layout->name) != nullptr;
        };
        compare_ranks(has_it(peer) ? peer : *std::ranges::find_if(ranks, has_it), rank,
                      *tensor.layout);
      }
    }
    // A disagreement between ranks says more than either's with the config, so it comes first.
    for (const Rank rank : ranks) {
      check_group(rank);
      compare_with_config(rank);
      for (const PublishedTensor& tensor : layouts_.of(rank)->tensors) check_held(rank, tensor);
    }
  }

 private:
  void fail(const Site& site, const std::string& message) {
    results_.fail(Check::GlobalSizeAgreement, site, message);
  }

  [[nodiscard]] bool is_optional(const ExpectedTensor& tensor) const {
    return tested_.is_outside && tensor.name != kWeightTensor &&
           (tensor.kind == TensorKind::PerElement || tensor.kind == TensorKind::PerRow);
  }

  bool lists_its_tensors(Rank rank) {
    const RankLayout& published = *layouts_.of(rank);
    std::int64_t expected_count = 0;
    for (std::int32_t table = 0; table < tested_.table_count(); ++table) {
      for (const ExpectedTensor& tensor : expected_[table]) {
        const bool is_published = published.find(table, tensor.name) != nullptr;
        if (is_published) ++expected_count;
        if (is_published || is_optional(tensor)) continue;
        fail({.rank = rank, .table = table},
             fmt::format("rank {} publishes no \"{}\"", rank, tensor.name));
        return false;
      }
    }
    if (count_of(published.tensors) == expected_count) return true;
    fail({.rank = rank}, fmt::format("rank {} publishes {} tensors, but the config has {}", rank,
                                     published.tensors.size(), expected_count));
    return false;
  }

  void check_group(Rank rank) {
    const std::vector<Rank>& published = *layouts_.of(rank)->sharding_group;
    const std::vector<Rank> group =
        tested_.replication.group_of(tested_.replication.replica_of(rank));
    if (published == group) return;
    if (published.size() != group.size()) {
      return fail({.rank = rank},
                  fmt::format("rank {} has {} ranks in its sharding group, but the config has {}",
                              rank, published.size(), group.size()));
    }
    const auto differing = std::ranges::mismatch(published, group);
    fail({.rank = rank},
         fmt::format("rank {} has rank {} in its sharding group, where the config has rank {}",
                     rank, *differing.in1, *differing.in2));
  }

  void compare_ranks(Rank peer, Rank rank, const TensorLayout& own) {
    const TensorLayout& other = *layouts_.of(peer)->find(own.table, own.name);
    results_.count(Check::GlobalSizeAgreement, 1);
    if (&other == &own) return;
    const auto disagree = [&](std::string_view what, std::string_view theirs,
                              std::string_view ours) {
      fail({.rank = rank, .peer = peer, .table = own.table},
           fmt::format("{} of \"{}\" is {} on rank {}, but {} on rank {}", what, own.name, theirs,
                       peer, ours, rank));
    };
    if (other.global_size != own.global_size) {
      return disagree("the global size", describe_size(own.name, other.global_size),
                      describe_size(own.name, own.global_size));
    }
    if (other.sharding_type != own.sharding_type) {
      return disagree("the sharding type", describe_type(other.sharding_type),
                      describe_type(own.sharding_type));
    }
    if (other.shards.size() != own.shards.size()) {
      return disagree("the number of shards", std::to_string(other.shards.size()),
                      std::to_string(own.shards.size()));
    }
    const bool same_ranks =
        own.sharding_type == ShardingType::DataParallel ||
        tested_.replication.replica_of(rank) == tested_.replication.replica_of(peer);
    for (std::size_t shard = 0; shard < own.shards.size(); ++shard) {
      const Tile& a = other.shards[shard];
      const Tile& b = own.shards[shard];
      if (a.offsets == b.offsets && a.sizes == b.sizes && (!same_ranks || a.rank == b.rank))
        continue;
      return disagree(fmt::format("shard {}", shard), describe_tile(a), describe_tile(b));
    }
  }

  void compare_with_config(Rank rank) {
    const RankLayout& published = *layouts_.of(rank);
    for (std::int32_t table = 0; table < tested_.table_count(); ++table) {
      const TableConfig& config = tested_.config.tables[table];
      const TensorLayout& weight = *published.find(table, kWeightTensor);
      const ShardingType type = config.sharding_type.value_or(weight.sharding_type);
      for (const ExpectedTensor& expected : expected_[table]) {
        const TensorLayout* found = published.find(table, expected.name);
        if (found == nullptr) continue;
        const TensorLayout& tensor = *found;
        const auto size = configured_size(config, expected.kind, weight);
        if (tensor.global_size != size) {
          fail({.rank = rank, .table = table},
               fmt::format("the global size of \"{}\" is {} on rank {}, but the config gives {}",
                           tensor.name, describe_size(tensor.name, tensor.global_size), rank,
                           describe_size(tensor.name, size)));
        } else if (tensor.sharding_type != type || !has_name(type)) {
          fail({.rank = rank, .table = table},
               fmt::format("the sharding type of \"{}\" is {} on rank {}, but the table's is {}",
                           tensor.name, describe_type(tensor.sharding_type), rank,
                           describe_type(type)));
        }
      }
    }
  }

  void check_held(Rank rank, const PublishedTensor& tensor) {
    const TensorLayout& layout = *tensor.layout;
    const Site site{.rank = rank, .table = layout.table};
    std::vector<HeldTile> held = tensor.held;
    std::ranges::sort(held, {}, &HeldTile::shard);
    std::size_t listed_count = 0;
    for (std::int32_t shard = 0; shard < count_of(layout.shards); ++shard) {
      const Tile& tile = layout.shards[shard];
      if (tile.rank != rank) continue;
      ++listed_count;
      results_.count(Check::GlobalSizeAgreement, 1);
      const auto storage = std::ranges::lower_bound(held, shard, {}, &HeldTile::shard);
      const bool exists = storage != held.end() && storage->shard == shard;
      if (exists && storage->sizes == tile.sizes) continue;
      return fail(
          site, fmt::format("rank {} publishes shard {} of \"{}\" as {}, but holds {}", rank, shard,
                            layout.name, describe_size(layout.name, tile.sizes),
                            exists ? describe_size(layout.name, storage->sizes) : "none"));
    }
    if (held.size() == listed_count) return;
    fail(site, fmt::format("rank {} holds {} shards of \"{}\", but is listed for {}", rank,
                           held.size(), layout.name, listed_count));
  }

  const ModelUnderTest& tested_;
  const Layouts& layouts_;
  CheckResults& results_;
  std::vector<std::vector<ExpectedTensor>> expected_;
};

}  // namespace

void check_global_size_agreement(const ModelUnderTest& tested, const Layouts& layouts,
                                 CheckResults& results) {
  Agreement(tested, layouts, results).check();
}

}  // namespace shardsim::sim::checks
