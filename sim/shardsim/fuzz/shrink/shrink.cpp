#include "shardsim/fuzz/shrink/shrink.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <set>
#include <tuple>
#include <utility>

#include "shardsim/core/hash.h"
#include "shardsim/core/lookup.h"
#include "shardsim/core/text.h"
#include "shardsim/fuzz/shrink/reductions.h"
#include "shardsim/scenario/batches/batch_loader.h"
#include "shardsim/scenario/format/document.h"
#include "shardsim/scenario/format/format.h"

namespace shardsim::sim::fuzz {
namespace {

using Reduction = Edits (*)(const Scenario&);

// The model goes first, while there are still so many ids that some will meet the fault anywhere.
constexpr std::array<Reduction, 6> kModelReductions = {
    fewer_tables, fewer_features, fewer_ranks, simpler_plans, fewer_keys, smaller_tables};
constexpr std::array<Reduction, 7> kDataReductions = {
    smaller_numbers, fewer_steps,     literal_batches, fewer_ids,
    fewer_samples,   plainer_batches, smaller_ids};

struct Complexity {
  std::int64_t ranks = 0;
  std::int64_t first_ranks = 0;
  std::int64_t tables = 0;
  std::int64_t lookups = 0;
  bool is_loaded = false;
  std::int64_t steps = 0;
  double ids = 0;
  double samples = 0;
  std::int64_t open_plans = 0;
  std::int64_t values = 0;
  double digits = 0;

  [[nodiscard]] auto order() const {
    return std::tie(ranks, first_ranks, tables, lookups, is_loaded, steps, ids, samples, open_plans,
                    values, digits);
  }
};

std::int32_t most_ranks(const Scenario& scenario) {
  return std::max(scenario.world_size, scenario.checkpoint ? scenario.checkpoint->world_size : 0);
}

void add_values(const Node& node, Complexity& complexity) {
  ++complexity.values;
  complexity.digits += std::log1p(static_cast<double>(static_cast<std::uint64_t>(node.integer)));
  for (const Node& child : node.children) add_values(child, complexity);
}

Complexity complexity_of(const Scenario& scenario, const std::string& text) {
  const std::vector<TableConfig>& tables = scenario.embeddings.tables;
  const Workload workload = workload_of(scenario);
  Complexity complexity{most_ranks(scenario),
                        scenario.world_size,
                        count_of(tables),
                        count_of(lookups_of(tables)),
                        scenario.batches.empty(),
                        step_count_of(scenario),
                        workload.ids,
                        workload.samples};
  for (const TableConfig& table : tables) {
    if (!table.sharding_type) ++complexity.open_plans;
    complexity.digits += static_cast<int>(table.sharding_type.value_or(ShardingType{}));
  }
  add_values(read_toml(text, ""), complexity);
  return complexity;
}

class Shrinker {
 public:
  Shrinker(Case failing, const std::function<Trial(const Case&)>& attempt)
      : best_(std::move(failing)),
        complexity_(complexity_of(best_.scenario, to_toml(best_.scenario))),
        attempt_(attempt) {}

  Case run() {
    move_to_cpu();
    for (bool has_shrunk = true; has_shrunk && !has_given_up_;) {
      while (apply_each(kModelReductions)) {
      }
      has_shrunk = apply_each(kDataReductions);
      has_shrunk |= lower_schedule_seed();
    }
    return std::move(best_);
  }

 private:
  bool apply_each(std::span<const Reduction> reductions) {
    bool has_shrunk = false;
    for (const Reduction reduction : reductions) {
      Edits edits = reduction(best_.scenario);
      for (std::size_t i = 0; i < edits.size() && !has_given_up_;) {
        if (try_edit(edits[i])) {
          has_shrunk = true;
          edits = reduction(best_.scenario);
        } else {
          ++i;
        }
      }
    }
    return has_shrunk;
  }

  bool try_edit(const Edit& edit) {
    Case candidate = best_;
    std::string text;
    try {
      edit(candidate.scenario);
      text = to_toml(candidate.scenario);
      if (!tried_.emplace(hash_text(text), best_.schedule_seed).second) return false;
      candidate.scenario = parse_scenario(text);
    } catch (const InputError&) {
      return false;
    }
    const Complexity complexity = complexity_of(candidate.scenario, text);
    // Once its bug is fixed the file should pass, and a run that compares nothing does not.
    if (complexity.samples == 0 && complexity_.samples > 0) return false;
    if (complexity.order() >= complexity_.order() || !adopt_if_failing(std::move(candidate)))
      return false;
    complexity_ = complexity;
    return true;
  }

  // A failure that keeps its device is thus known to be the device's.
  void move_to_cpu() {
    if (best_.device == ComputeDevice::Cpu) return;
    Case candidate = best_;
    candidate.device = ComputeDevice::Cpu;
    adopt_if_failing(std::move(candidate));
  }

  bool lower_schedule_seed() {
    for (const std::int64_t seed : numbers_below(static_cast<std::int64_t>(best_.schedule_seed))) {
      Case candidate = best_;
      candidate.schedule_seed = seed;
      if (adopt_if_failing(std::move(candidate))) return true;
    }
    return false;
  }

  bool adopt_if_failing(Case candidate) {
    const Trial trial = has_given_up_ ? Trial::GiveUp : attempt_(candidate);
    has_given_up_ = trial == Trial::GiveUp;
    if (trial == Trial::StillFails) best_ = std::move(candidate);
    return trial == Trial::StillFails;
  }

  Case best_;
  Complexity complexity_;
  const std::function<Trial(const Case&)>& attempt_;
  std::set<std::pair<std::uint64_t, std::uint64_t>> tried_;
  bool has_given_up_ = false;
};

}  // namespace

CaseSize size_of(Scenario scenario) {
  scenario.data.shuffle_keys = false;
  CaseSize size{most_ranks(scenario), count_of(scenario.embeddings.tables)};
  const std::unique_ptr<BatchLoader> loader = make_batch_loader(scenario);
  while (const std::optional<StepInputs> step = loader->next()) {
    ++size.steps;
    for (const RankInputs& batch : step->ranks) {
      size.ids += count_of(batch.features.values);
      size.batch = std::max(size.batch, batch.features.stride);
      for (const std::int32_t length : batch.features.lengths)
        size.bag = std::max<std::int64_t>(size.bag, length);
    }
  }
  for (const TableConfig& table : scenario.embeddings.tables) {
    size.width = std::max(size.width, table.embedding_dim);
    size.rows = std::max(size.rows, table.num_embeddings);
  }
  size.is_tuned = scenario.tuning != Tuning{};
  return size;
}

std::vector<std::string> needs_of(const CaseSize& size) {
  std::vector<std::string> needs;
  const auto note = [&](std::int64_t count, std::int64_t ordinary, const char* what) {
    if (count > ordinary) needs.push_back(with_commas(count) + what);
  };
  note(size.ranks, 4, " ranks");
  note(size.tables, 3, " tables");
  note(size.steps, 5, " steps");
  note(size.batch, 8, " samples in a batch");
  note(size.bag, 8, " ids in a bag");
  note(size.width, 8, " columns");
  note(size.rows, 100, " rows");
  if (size.is_tuned)
    needs.emplace_back("a lowered threshold, under [tuning], which a large job would pass");
  return needs;
}

Case shrink(Case failing, const std::function<Trial(const Case&)>& attempt) {
  return Shrinker(std::move(failing), attempt).run();
}

}  // namespace shardsim::sim::fuzz
