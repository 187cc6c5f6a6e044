#include "tools/analyze/analysis_scenario.h"

#include <set>

#include "shardsim/core/text.h"
#include "shardsim/os/format_error.h"
#include "shardsim/readers/line_reader.h"
#include "shardsim/scenario/format/section.h"

namespace shardsim::sim {
namespace {

// The model that judges the run holds everything in memory.
constexpr double kMostAnalysedIds = 1e7;

void analysis_keys(Section& keys, AnalysisScenario& scenario) {
  const AnalysisScenario base;
  std::int64_t format = 1;
  keys.field("format", format, 1, kAtLeastOne);
  if (const Node* node = keys.peek("format")) io::refuse_newer_format(format, 1, node->location());
  keys.field("world_size", scenario.world_size, base.world_size, {.min = 1, .max = 1024});
  keys.field("through_files", scenario.through_files, base.through_files);
  keys.only_when(!scenario.through_files, "through_files is false",
                 [&] { keys.field("worker_ranks", scenario.worker_ranks, {}); });
  keys.field("metrics", scenario.metrics, base.metrics);
  keys.field("num_embeddings", scenario.num_embeddings, base.num_embeddings, {.max = 1e5});
  keys.field("batch_size", scenario.batch_size, base.batch_size, {.min = 1, .max = 1e9});
  keys.field("seed", scenario.seed, base.seed);
  keys.field("samples", scenario.samples, base.samples, {.min = 1, .max = 1e6});
  keys.field("features", scenario.features, base.features, {.min = 1, .max = 100});
  keys.field("max_bag_length", scenario.max_bag_length, base.max_bag_length, {.max = 1e6});
  keys.field("id_range", scenario.id_range, base.id_range);
}

}  // namespace

AnalysisScenario load_analysis_scenario(const std::string& path,
                                        const std::vector<std::string>& overrides) {
  constexpr std::size_t kMaxFileBytes = std::size_t{1} << 20U;
  LineReader lines(path);
  std::string text;
  for (std::string line; lines.next(line);) {
    if (text.append(line).append("\n").size() <= kMaxFileBytes) continue;
    throw InputError("this is too long for a scenario", "Give a scenario, not a data file.",
                     lines.location());
  }
  Node document = read_toml(text, escape_controls(path));
  for (const std::string& assignment : overrides) apply_override(document, assignment);
  AnalysisScenario scenario;
  KeyLocations locations;
  Section::read(document, locations, [&](Section& keys) { analysis_keys(keys, scenario); });

  const std::set<Rank> ranks(scenario.worker_ranks.begin(), scenario.worker_ranks.end());
  if (ranks.size() < scenario.worker_ranks.size() ||
      ranks.lower_bound(scenario.world_size) != ranks.end()) {
    throw InputError("worker_ranks must be different ranks of the world",
                     "Change them, or world_size.", locations["worker_ranks"]);
  }
  if (static_cast<double>(scenario.samples * scenario.features * (scenario.max_bag_length + 1)) >
      kMostAnalysedIds) {
    throw InputError("there may be more than ten million ids and bags, too many to verify",
                     "Lower samples, features or max_bag_length.", {escape_controls(path)});
  }
  return scenario;
}

AnalysisScenario generate_analysis_scenario(Random random) {
  std::int64_t draw = 0;
  const auto one_of = [&](std::vector<std::int64_t> values) {
    return values[random.at(draw++).below(count_of(values))];
  };
  AnalysisScenario scenario{.world_size = static_cast<std::int32_t>(one_of({1, 2, 3, 4, 7})),
                            .metrics = {},
                            .num_embeddings = one_of({0, 0, 1, 7, 300}),
                            .batch_size = one_of({5, 16, 65536}),
                            .seed = random.bits(),
                            .samples = 1 + random.at(-1).below(one_of({4, 4, 30, 30, 300})),
                            .features = one_of({1, 2, 3}),
                            .max_bag_length = one_of({0, 1, 4, 12}),
                            .id_range = one_of({0, 1, 20, 70000})};
  while (scenario.metrics.empty()) {
    for (const char* metric : {"id_frequency", "seqlen", "id_rarity"}) {
      if (one_of({0, 1}) == 1) scenario.metrics.emplace_back(metric);
    }
  }
  const std::int64_t mode = one_of({0, 1, 2});
  scenario.through_files = mode == 1;
  for (Rank rank = 0; mode == 2 && rank < scenario.world_size; ++rank) {
    if (rank == 0 || one_of({0, 1, 1}) == 1) scenario.worker_ranks.push_back(rank);
  }
  return scenario;
}

std::vector<std::vector<std::vector<std::int64_t>>> samples_of(const AnalysisScenario& scenario) {
  std::vector<std::vector<std::vector<std::int64_t>>> samples(scenario.samples);
  for (std::int64_t sample = 0; sample < scenario.samples; ++sample) {
    for (std::int64_t feature = 0; feature < scenario.features; ++feature) {
      const Random bag = Random(scenario.seed).at(sample).at(feature);
      auto& ids = samples[sample].emplace_back(bag.below(scenario.max_bag_length + 1));
      for (std::size_t i = 0; i < ids.size(); ++i) {
        const Random id = bag.at(i);
        ids[i] = scenario.id_range == 0 ? static_cast<std::int64_t>(id.bits())
                                        : id.at(0).below(1 + id.below(scenario.id_range));
      }
    }
  }
  return samples;
}

}  // namespace shardsim::sim
