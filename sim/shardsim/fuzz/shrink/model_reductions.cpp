#include <algorithm>
#include <bit>
#include <map>
#include <numeric>
#include <set>
#include <utility>

#include "shardsim/core/lookup.h"
#include "shardsim/core/traits.h"
#include "shardsim/fuzz/shrink/reductions.h"
#include "shardsim/scenario/batches/batch_source.h"
#include "shardsim/scenario/format/document.h"
#include "shardsim/scenario/format/format.h"

namespace shardsim::sim::fuzz {
namespace {

void drop_unread_features(Scenario& scenario) {
  const std::vector<InputFeature> read = input_features_of(scenario);
  for (LiteralBatch& batch : scenario.batches) {
    std::map<std::string, LiteralFeature> kept;
    for (const InputFeature& feature : read) {
      auto entry = batch.features.extract(feature.name);
      if (!entry) continue;
      if (!feature.weighted) entry.mapped().weights.clear();
      kept.insert(std::move(entry));
    }
    batch.features = std::move(kept);
  }
}

void keep_tables(Scenario& scenario, const std::function<bool(std::int64_t)>& is_kept) {
  std::vector<TableConfig>& tables = scenario.embeddings.tables;
  scenario.data.tables.resize(tables.size());
  for (std::int64_t i = count_of(tables) - 1; i >= 0; --i) {
    if (is_kept(i)) continue;
    if (scenario.checkpoint) {
      std::erase_if(scenario.checkpoint->tables,
                    [&](const ResumedTable& table) { return table.name == tables[i].name; });
    }
    if (scenario.collection) std::erase(scenario.collection->frozen_tables, tables[i].name);
    tables.erase(tables.begin() + i);
    scenario.data.tables.erase(scenario.data.tables.begin() + i);
  }
  // They name tables by position.
  scenario.locations.clear();
  drop_unread_features(scenario);
}

void drop_feature(TableConfig& table, std::int64_t index) {
  if (auto& collision = table.managed_collision) {
    std::erase(collision->read_only_features, table.feature_names[index]);
    std::vector<std::int64_t>& ttls = collision->per_feature_ttl;
    if (index < count_of(ttls)) ttls.erase(ttls.begin() + index);
  }
  table.feature_names.erase(table.feature_names.begin() + index);
}

void release_shards(TableConfig& table) {
  table.ranks.clear();
  table.row_sizes.clear();
  table.row_capacities.clear();
}

// Row shards that no longer have a rank of their own join the last that does.
void fit_explicit_rows(TableConfig& table, std::size_t shard_count) {
  for (std::vector<std::int64_t>* sizes : {&table.row_sizes, &table.row_capacities}) {
    for (; sizes->size() > shard_count; sizes->pop_back()) sizes->end()[-2] += sizes->back();
  }
}

void resume_on(CheckpointConfig& checkpoint, std::int32_t world_size) {
  checkpoint.world_size = world_size;
  for (auto* size : {&checkpoint.local_world_size, &checkpoint.sharding_group_size}) {
    if (size->value_or(0) > 0 && world_size > 0) *size = std::gcd(**size, world_size);
  }
}

void move_ranks(Scenario& scenario, std::int32_t world_size, const std::function<Rank(Rank)>& to) {
  const std::int32_t factor = (scenario.world_size + world_size - 1) / world_size;
  scenario = with_world(std::move(scenario), world_size);
  for (std::int64_t& size : scenario.batch_sizes) size *= factor;
  if (scenario.checkpoint)
    resume_on(*scenario.checkpoint, std::min(scenario.checkpoint->world_size, world_size));
  for (Rank* rank : {&scenario.faults.slow_rank, &scenario.faults.dead_rank}) {
    if (*rank >= 0) *rank = to(*rank);
  }
  for (TableConfig& table : scenario.embeddings.tables) {
    std::set<Rank> taken;
    for (Rank& rank : table.ranks) rank = to(rank);
    std::erase_if(table.ranks, [&](Rank rank) { return !taken.insert(rank).second; });
    fit_explicit_rows(table, taken.empty() ? world_of(scenario).local_size : taken.size());
  }
  std::set<std::pair<std::int64_t, Rank>> places;
  for (LiteralBatch& batch : scenario.batches) batch.rank = to(batch.rank);
  std::erase_if(scenario.batches, [&](const LiteralBatch& batch) {
    return !places.emplace(batch.step, batch.rank).second;
  });
}

// An id keeps its distance from the nearer end, or else its share of the way down.
std::int64_t moved_row(std::int64_t row, std::int64_t old_count, std::int64_t count, bool scales) {
  if (row < 0) return row;
  if (row >= old_count) return row - old_count + count;
  if (!scales) return row < old_count / 2 ? row % count : count - 1 - (old_count - 1 - row) % count;
  const double share = static_cast<double>(row) / static_cast<double>(old_count);
  return std::min(count - 1, static_cast<std::int64_t>(share * static_cast<double>(count)));
}

void resize_rows(Scenario& scenario, std::size_t index, std::int64_t count, bool scales) {
  TableConfig& table = scenario.embeddings.tables[index];
  const std::int64_t old_count = std::exchange(table.num_embeddings, count);
  std::int64_t rest = count;
  for (std::int64_t& size : table.row_sizes) rest -= size = std::min(size, rest);
  if (!table.row_sizes.empty()) table.row_sizes.back() += rest;
  if (index < scenario.data.tables.size()) {
    std::int64_t& range = scenario.data.tables[index].id_range;
    range = range > old_count ? 2 * count : std::min(range, count);
  }
  if (auto& collision = table.managed_collision) {
    collision->mch_size = moved_row(collision->mch_size, old_count, count, scales);
    collision->total_num_buckets = std::min(collision->total_num_buckets, count);
    return;
  }
  for (LiteralBatch& batch : scenario.batches) {
    for (const std::string& name : features_of(table)) {
      if (!batch.features.contains(name)) continue;
      for (std::vector<std::int64_t>& bag : batch.features[name].bags) {
        for (std::int64_t& id : bag) id = moved_row(id, old_count, count, scales);
      }
    }
  }
}

// What fails on a world often hangs on how sizes divide by it, so a smaller world is tried with
// several layouts and sizes.
void add_worlds_of(std::int32_t size, Edits& edits) {
  const auto with = [&](const Edit& change) {
    edits.emplace_back([=](Scenario& scenario) {
      move_ranks(scenario, size, [=](Rank rank) { return rank % size; });
      change(scenario);
    });
  };
  with([](Scenario& /*scenario*/) {});
  with([](Scenario& scenario) { ++scenario.seed; });
  with([](Scenario& scenario) {
    std::ranges::for_each(scenario.embeddings.tables, release_shards);
  });
  for (const std::int32_t part : {1, 2}) {
    with([=](Scenario& scenario) {
      if (scenario.local_world_size > 0) scenario.local_world_size = part;
    });
    with([=](Scenario& scenario) {
      std::int32_t& group_size = scenario.embeddings.replication.sharding_group_size;
      if (group_size == 0) return;
      group_size = part;
      std::ranges::for_each(scenario.embeddings.tables, release_shards);
    });
  }
  for (const std::int64_t rows : {1, size + 1, 4 * size + 1}) {
    with([=](Scenario& scenario) {
      for (std::size_t i = 0; i < scenario.embeddings.tables.size(); ++i) {
        resize_rows(scenario, i, rows, true);
      }
    });
  }
}

/// The position among its siblings of each node on the way from the top.
using NodePath = std::vector<std::size_t>;
using NodeVisitor = std::function<void(const Node&, const NodePath&)>;

// Literal batches have reductions of their own.
void visit_options(const Node& parent, NodePath& path, const NodeVisitor& visit) {
  for (std::size_t i = 0; i < parent.children.size(); ++i) {
    const Node& child = parent.children[i];
    if (path.empty() && (child.key == "batches" || child.key == "format")) continue;
    path.push_back(i);
    visit(child, path);
    visit_options(child, path, visit);
    path.pop_back();
  }
}

void for_each_option(const Scenario& scenario, const NodeVisitor& visit) {
  NodePath path;
  visit_options(read_toml(to_toml(scenario), ""), path, visit);
}

/// Removes the node, or with a `number` sets it.
Edit edit_at(NodePath path, std::optional<std::int64_t> number) {
  return [path = std::move(path), number](Scenario& scenario) {
    Node document = read_toml(to_toml(scenario), "");
    std::vector<Node>* siblings = &document.children;
    for (std::size_t i = 0; i + 1 < path.size(); ++i) siblings = &(*siblings)[path[i]].children;
    if (number) {
      (*siblings)[path.back()].integer = *number;
    } else {
      siblings->erase(siblings->begin() + static_cast<std::ptrdiff_t>(path.back()));
    }
    scenario = parse_scenario(write_toml(document));
  };
}

}  // namespace

Edits fewer_tables(const Scenario& scenario) {
  const std::int64_t count = count_of(scenario.embeddings.tables);
  Edits edits;
  if (!scenario.pools.empty()) {
    edits.emplace_back([](Scenario& edited) {
      edited.batches.clear();
      keep_tables(edited, [](std::int64_t /*table*/) { return false; });
    });
  }
  // Of hundreds of tables, halves and quarters go first.
  for (std::int64_t part = count / 2; part >= 8; part /= 2) {
    edits.emplace_back([=](Scenario& edited) {
      keep_tables(edited, [=](std::int64_t table) { return table < count - part; });
    });
  }
  for (const bool keeps_one : {true, false}) {
    for (std::int64_t i = 0; count > 1 && i < count; ++i) {
      edits.emplace_back([=](Scenario& edited) {
        keep_tables(edited, [=](std::int64_t table) { return (table == i) == keeps_one; });
      });
    }
  }
  return edits;
}

Edits fewer_features(const Scenario& scenario) {
  Edits edits;
  for (std::size_t table = 0; table < scenario.embeddings.tables.size(); ++table) {
    const std::int64_t count = count_of(scenario.embeddings.tables[table].feature_names);
    for (std::int64_t i = 0; count > 1 && i < count; ++i) {
      edits.emplace_back([=](Scenario& edited) {
        drop_feature(edited.embeddings.tables[table], i);
        drop_unread_features(edited);
      });
    }
  }
  return edits;
}

Edits fewer_ranks(const Scenario& scenario) {
  Edits edits;
  for (const std::int64_t size : numbers_below(scenario.world_size)) {
    if (size > 0) add_worlds_of(static_cast<std::int32_t>(size), edits);
  }
  for (const std::int64_t size :
       numbers_below(scenario.checkpoint ? scenario.checkpoint->world_size : 0)) {
    edits.emplace_back(
        [=](Scenario& edited) { resume_on(*edited.checkpoint, static_cast<std::int32_t>(size)); });
  }
  const std::int32_t size = scenario.world_size - 1;
  for (Rank gone = 0; size > 0 && gone < std::min(size, 16); ++gone) {
    edits.emplace_back([=](Scenario& edited) {
      move_ranks(edited, size, [=](Rank rank) { return rank > gone ? rank - 1 : rank; });
    });
  }
  return edits;
}

Edits simpler_plans(const Scenario& scenario) {
  Edits edits;
  for (std::size_t i = 0; i < scenario.embeddings.tables.size(); ++i) {
    for (const ShardingType type : values_of<ShardingType>()) {
      edits.emplace_back([=](Scenario& edited) {
        TableConfig& table = edited.embeddings.tables[i];
        table.sharding_type = type;
        table.sharding_types.clear();
        release_shards(table);
        if (!splits_columns(type) && !splits_rows_within_host(type)) table.column_sizes.clear();
      });
    }
  }
  return edits;
}

Edits smaller_tables(const Scenario& scenario) {
  Edits edits;
  for (std::size_t i = 0; i < scenario.embeddings.tables.size(); ++i) {
    const TableConfig& table = scenario.embeddings.tables[i];
    for (const std::int64_t rows : numbers_below(table.num_embeddings)) {
      if (rows == 0) continue;
      edits.emplace_back([=](Scenario& edited) { resize_rows(edited, i, rows, true); });
      edits.emplace_back([=](Scenario& edited) { resize_rows(edited, i, rows, false); });
    }
    const bool has_blocks = table.min_partition > 0 || !table.column_sizes.empty();
    for (const std::int64_t width : numbers_below(has_blocks ? table.embedding_dim : 0)) {
      if (width < 2) continue;
      edits.emplace_back([=](Scenario& edited) {
        TableConfig& narrow = edited.embeddings.tables[i];
        narrow.embedding_dim = width;
        if (narrow.column_sizes.empty()) {
          narrow.min_partition = 1;
        } else {
          narrow.column_sizes = {1, width - 1};
          const auto type = narrow.sharding_type;
          const bool is_grid = type && splits_rows(*type) && splits_columns(*type);
          if (!is_grid && narrow.ranks.size() > 2) narrow.ranks.resize(2);
        }
      });
    }
  }
  return edits;
}

std::vector<std::int64_t> numbers_below(std::int64_t number) {
  if (number <= 0) return {};
  const auto power =
      static_cast<std::int64_t>(std::bit_floor(static_cast<std::uint64_t>(number - 1)));
  std::set<std::int64_t> numbers = {0, 1, 2, 3, 4, 5, number / 2, number / 2 + 1, power, power + 1};
  // Ever smaller cuts find a threshold exactly, where cuts of one would use up the effort.
  for (std::int64_t cut = number / 4; cut > 1; cut /= 4) numbers.insert(number - cut);
  numbers.insert(number - 1);
  return {numbers.begin(), numbers.lower_bound(number)};
}

Edits fewer_keys(const Scenario& scenario) {
  Edits edits;
  for_each_option(scenario, [&](const Node& /*node*/, const NodePath& path) {
    edits.push_back(edit_at(path, std::nullopt));
  });
  return edits;
}

Edits smaller_numbers(const Scenario& scenario) {
  Edits edits;
  for_each_option(scenario, [&](const Node& node, const NodePath& path) {
    if (node.kind != Node::Kind::Integer) return;
    // One seed is no simpler than another, beyond being short.
    const std::int64_t bound =
        node.key == "seed" ? std::min<std::int64_t>(node.integer, 6) : node.integer;
    for (const std::int64_t number : numbers_below(bound)) edits.push_back(edit_at(path, number));
  });
  return edits;
}

}  // namespace shardsim::sim::fuzz
