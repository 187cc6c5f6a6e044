#include "shardsim/checks/judge/record.h"

#include <algorithm>

#include "shardsim/checks/judge/phases.h"

namespace shardsim::sim::checks {
namespace {

void record_bag(const oracle::TableModel& model, const oracle::RoutedFeature& routed,
                std::int64_t bag, RecordedLookup& recorded) {
  recorded.ids.emplace_back();
  if (recorded.weights) recorded.weights->emplace_back();
  if (recorded.remapped) recorded.remapped->emplace_back();
  for (std::int64_t kept = routed.kept_bags[bag]; kept < routed.kept_bags[bag + 1]; ++kept) {
    const oracle::SentId& sent = routed.sent[routed.pooled ? kept : routed.vector_of[kept]];
    const std::int64_t first_row = model.geometry().row_shards[sent.row_shard].begin;
    recorded.ids.back().push_back(routed.kept_ids[kept]);
    if (recorded.weights) recorded.weights->back().push_back(sent.weight);
    if (recorded.remapped) {
      recorded.remapped->back().push_back(sent.row == kNoRow ? kNoRow : first_row + sent.row);
    }
  }
}

RecordedLookup record_lookup(const oracle::TableModel& model, const Lookup& lookup,
                             const oracle::RoutedFeature& routed, const Vectors& output) {
  const TableConfig& table = model.config();
  RecordedLookup recorded{.table = table.name, .feature = lookup.feature, .output = output};
  if (routed.pooled && (table.weighted || table.feature_processor)) recorded.weights.emplace();
  if (table.managed_collision || table.bounds_check == BoundsCheck::Replace) {
    recorded.remapped.emplace();
  }
  const std::int64_t bag_count = routed.pooled ? output.count : routed.bag_count();
  for (std::int64_t sample = 0; sample < bag_count; ++sample) {
    record_bag(model, routed, routed.pooled ? routed.vector_of[sample] : sample, recorded);
  }
  return recorded;
}

void record_shard(const oracle::ShardModel& shard, RecordedTable& table) {
  const std::int64_t width = shard.columns().size();
  std::vector<float> initial_values;
  for (const auto& [row, known] : shard.touched()) {
    RecordedRow& recorded = table.rows[shard.rows().begin + row];
    shard.fill_initial_values(row, initial_values);
    std::copy_n(initial_values.begin(), width, std::back_inserter(recorded.initial));
    std::copy_n(known.values.begin(), width, std::back_inserter(recorded.final));
  }
}

}  // namespace

void record_forward(const ModelUnderTest& tested, const StepInbox& inbox, Record& record) {
  RecordedStep& step = record.steps.emplace_back();
  step.ranks.resize(tested.world_size());
  for (Rank rank = 0; rank < tested.world_size(); ++rank) {
    for (std::int32_t index = 0; index < tested.lookup_count(); ++index) {
      const Lookup& lookup = tested.lookups[index];
      step.ranks[rank].push_back(record_lookup(tested.models[lookup.table], lookup,
                                               inbox.modelled.feature(lookup, rank),
                                               inbox.outputs.of(rank)->outputs[index]));
    }
  }
}

void record_gradients(const StepInbox& inbox, RecordedStep& step) {
  for (Rank rank = 0; rank < count_of(step.ranks); ++rank) {
    const std::vector<Vectors>& gradients = inbox.gradients.of(rank)->gradients;
    for (std::size_t lookup = 0; lookup < gradients.size(); ++lookup) {
      step.ranks[rank][lookup].grad = gradients[lookup];
    }
  }
}

void record_rows(const ModelUnderTest& tested, Record& record) {
  record.tables.clear();
  for (const oracle::TableModel& model : tested.models) {
    RecordedTable& table = record.tables.emplace_back();
    table.name = model.config().name;
    for (std::int32_t block = 0; block < model.block_count(); ++block) {
      for (std::int32_t row_shard = 0; row_shard < model.row_shard_count(); ++row_shard) {
        record_shard(model.shard({0, block, row_shard}), table);
      }
    }
  }
}

void record_loaded_rows(const Record& loaded, Record& record) {
  for (std::size_t table = 0; table < loaded.tables.size(); ++table) {
    for (const auto& [row, values] : loaded.tables[table].rows) {
      record.tables[table].rows[row].initial = values.final;
    }
  }
}

}  // namespace shardsim::sim::checks
