#include <algorithm>
#include <set>

#include "shardsim/fuzz/shrink/reductions.h"
#include "shardsim/scenario/batches/batch_loader.h"
#include "shardsim/scenario/batches/batch_source.h"

namespace shardsim::sim::fuzz {
namespace {

constexpr double kMostWrittenValues = 20'000;

template <typename Batches, typename Visit>
void for_each_feature(Batches& batches, Visit visit) {
  for (auto& batch : batches) {
    for (auto& entry : batch.features) visit(entry.second);
  }
}

/// Removes all of `count` items, then each half, each quarter, and so on down to single ones.
Edits removals_of(double count, void (*remove)(Scenario&, Range)) {
  Edits edits;
  const auto total = static_cast<std::int64_t>(count);
  for (std::int64_t size = total; size > 0; size /= 2) {
    for (std::int64_t begin = 0; begin < total; begin += size) {
      edits.emplace_back([=](Scenario& scenario) { remove(scenario, {begin, begin + size}); });
    }
  }
  return edits;
}

/// `items` are numbers `first` and up of all that `range` counts in.
template <typename T>
void erase_within(std::vector<T>& items, std::int64_t first, Range range) {
  const auto place = [&](std::int64_t number) {
    return items.begin() + std::clamp<std::int64_t>(number - first, 0, count_of(items));
  };
  items.erase(place(range.begin), place(range.end));
}

void remove_ids(Scenario& scenario, Range range) {
  std::int64_t first = 0;
  for_each_feature(scenario.batches, [&](LiteralFeature& feature) {
    for (std::size_t bag = 0; bag < feature.bags.size(); ++bag) {
      const std::int64_t count = count_of(feature.bags[bag]);
      erase_within(feature.bags[bag], first, range);
      if (!feature.weights.empty()) erase_within(feature.weights[bag], first, range);
      first += count;
    }
  });
}

void drop_unused_bags(LiteralFeature& feature) {
  for (std::int64_t bag = count_of(feature.bags) - 1; bag >= 0; --bag) {
    if (std::ranges::count(feature.inverse_indices, bag) > 0) continue;
    erase_within(feature.bags, 0, {bag, bag + 1});
    erase_within(feature.weights, 0, {bag, bag + 1});
    for (std::int64_t& index : feature.inverse_indices) index -= index > bag ? 1 : 0;
  }
}

void remove_samples(Scenario& scenario, Range range) {
  std::int64_t first = 0;
  for (LiteralBatch& batch : scenario.batches) {
    const std::int64_t count = sample_count_of(batch);
    for (auto& entry : batch.features) {
      LiteralFeature& feature = entry.second;
      if (feature.inverse_indices.empty()) {
        erase_within(feature.bags, first, range);
        erase_within(feature.weights, first, range);
      } else {
        erase_within(feature.inverse_indices, first, range);
        drop_unused_bags(feature);
      }
    }
    first += count;
  }
}

void remove_steps(Scenario& scenario, Range range) {
  const auto close_gap = [&](std::int64_t& step) { step -= step >= range.end ? range.size() : 0; };
  std::erase_if(scenario.batches, [&](const auto& batch) { return range.contains(batch.step); });
  std::erase_if(scenario.eval_steps, [&](std::int64_t step) { return range.contains(step); });
  for (LiteralBatch& batch : scenario.batches) close_gap(batch.step);
  for (std::int64_t& step : scenario.eval_steps) close_gap(step);
  if (!scenario.checkpoint) return;
  std::int64_t& last_saved = scenario.checkpoint->after_step;
  if (range.contains(last_saved)) last_saved = std::max<std::int64_t>(range.begin - 1, 0);
  close_gap(last_saved);
}

// The last batch stays even if empty, because it says how many steps there are.
void drop_empty_entries(Scenario& scenario) {
  const std::int64_t last_step = step_count_of(scenario) - 1;
  for (LiteralBatch& batch : scenario.batches) {
    std::erase_if(batch.features, [](const auto& entry) { return entry.second.bags.empty(); });
  }
  std::erase_if(scenario.batches, [](const auto& batch) { return batch.features.empty(); });
  if (std::ranges::count(scenario.batches, last_step, &LiteralBatch::step) > 0) return;
  scenario.batches.push_back({.step = last_step});
}

}  // namespace

Workload workload_of(const Scenario& scenario) {
  Workload workload;
  if (!scenario.batches.empty()) {
    for (const LiteralBatch& batch : scenario.batches) {
      workload.samples += static_cast<double>(sample_count_of(batch));
    }
    for_each_feature(scenario.batches, [&](const LiteralFeature& feature) {
      for (const auto& bag : feature.bags) workload.ids += static_cast<double>(bag.size());
    });
    return workload;
  }
  for (Rank rank = 0; rank < scenario.world_size && !scenario.batch_sizes.empty(); ++rank) {
    workload.samples +=
        static_cast<double>(scenario.steps) * static_cast<double>(batch_size_of(scenario, rank));
  }
  for (const InputFeature& feature : input_features_of(scenario)) {
    const std::int64_t length = synthetic_bags_of(scenario, feature.tables.front()).max_length;
    workload.ids += workload.samples * static_cast<double>(length);
  }
  return workload;
}

Edits fewer_steps(const Scenario& scenario) {
  if (!scenario.batches.empty()) {
    return removals_of(static_cast<double>(step_count_of(scenario)), remove_steps);
  }
  Edits edits;
  for (const std::int64_t steps : numbers_below(scenario.steps)) {
    if (steps == 0) continue;
    edits.emplace_back([=](Scenario& edited) {
      edited.steps = steps;
      if (edited.checkpoint && edited.checkpoint->after_step >= steps)
        edited.checkpoint->after_step = steps - 1;
    });
  }
  return edits;
}

Edits literal_batches(const Scenario& scenario) {
  if (!scenario.batches.empty()) return {};
  Edits edits;
  for (const std::int64_t size : numbers_below(std::ranges::max(scenario.batch_sizes))) {
    edits.emplace_back([=](Scenario& edited) {
      for (std::int64_t& each : edited.batch_sizes) each = std::min(each, size);
    });
  }
  const Workload workload = workload_of(scenario);
  // Without a feature, a literal batch cannot say how many samples it has.
  if (workload.ids > 0 && workload.ids + workload.samples <= kMostWrittenValues)
    edits.emplace_back(write_out_batches);
  return edits;
}

Edits fewer_samples(const Scenario& scenario) {
  return removals_of(scenario.batches.empty() ? 0 : workload_of(scenario).samples, remove_samples);
}

Edits fewer_ids(const Scenario& scenario) {
  return removals_of(scenario.batches.empty() ? 0 : workload_of(scenario).ids, remove_ids);
}

Edits plainer_batches(const Scenario& scenario) {
  if (scenario.batches.empty()) return {};
  return {drop_empty_entries,
          [](Scenario& edited) {
            for_each_feature(edited.batches, [](LiteralFeature& each) { each.weights.clear(); });
          },
          [](Scenario& edited) {
            for_each_feature(edited.batches,
                             [](LiteralFeature& each) { each.inverse_indices.clear(); });
          }};
}

Edits smaller_ids(const Scenario& scenario) {
  std::set<std::int64_t> ids;
  for_each_feature(scenario.batches, [&](const LiteralFeature& feature) {
    for (const auto& bag : feature.bags) ids.insert(bag.begin(), bag.end());
  });
  Edits edits;
  for (const std::int64_t id : ids) {
    // Halving a 64-bit pattern would take dozens of runs to gain nothing.
    for (const std::int64_t smaller : numbers_below(id < 0 || id > 1 << 16 ? 12 : id)) {
      edits.emplace_back([=](Scenario& edited) {
        for_each_feature(edited.batches, [&](LiteralFeature& feature) {
          for (auto& bag : feature.bags) std::ranges::replace(bag, id, smaller);
        });
      });
    }
  }
  return edits;
}

}  // namespace shardsim::sim::fuzz
