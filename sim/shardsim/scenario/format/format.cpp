#include "shardsim/scenario/format/format.h"

#include "shardsim/core/text.h"
#include "shardsim/os/format_version.h"
#include "shardsim/readers/line_reader.h"
#include "shardsim/scenario/format/keys.h"
#include "shardsim/scenario/limits.h"

namespace shardsim::sim {
namespace {

void format_key(Section& top) {
  std::int64_t format = kScenarioFormat;
  if (!top.reading()) return top.put("format", encode(format));
  top.field("format", format, kScenarioFormat, kAtLeastOne);
  if (const Node* node = top.peek("format"))
    io::refuse_newer_format(format, kScenarioFormat, node->location());
}

void workload_keys(Section& top, Scenario& scenario, const Scenario& base) {
  if (!top.reading() && !scenario.batches.empty()) return;
  top.field("steps", scenario.steps, base.steps, {.max = 1e12});
  if (!top.reading() && scenario.batch_sizes.size() == 1) {
    return top.field("batch_size", scenario.batch_sizes.front(), base.batch_sizes.front());
  }
  top.field("batch_size", scenario.batch_sizes, base.batch_sizes, {.max = 1 << 24});
}

/// A table of sentences, under keys of the writer's choosing.
void notes_key(Section& top, std::string_view key, std::map<std::string, std::string>& notes) {
  const Node* given = top.peek(key);
  top.child(key, [&](Section& keys) {
    if (given != nullptr) {
      for (const Node& node : given->children) notes.try_emplace(node.key);
    }
    for (auto& [subject, reason] : notes) keys.required(subject, reason);
  });
}

void scenario_keys(Section& top, Scenario& scenario) {
  const Scenario base;
  format_key(top);
  top.field("world_size", scenario.world_size, base.world_size, {1, kMaxWorldSize});
  top.field("local_world_size", scenario.local_world_size, base.local_world_size);
  workload_keys(top, scenario, base);
  top.field("eval_steps", scenario.eval_steps, {});
  top.field("seed", scenario.seed, base.seed);
  top.field("arithmetic", scenario.arithmetic, base.arithmetic);
  top.field("pipeline", scenario.pipeline, base.pipeline);
  top.only_when(scenario.pipeline == PipelineType::SemiSync, R"(pipeline is "semi_sync")",
                [&] { top.field("start_batch", scenario.start_batch, base.start_batch); });
  top.derived_field("flat_shard_limit_bytes", scenario.embeddings.flat_shard_limit_bytes,
                    base.embeddings.flat_shard_limit_bytes);
  cluster_keys(top, scenario);
  model_keys(top, scenario);
  table_keys(top, scenario);
  pool_keys(top, scenario);
  checkpoint_keys(top, scenario);
  batch_keys(top, scenario);
  notes_key(top, "assumed", scenario.assumed);
  notes_key(top, "dropped", scenario.dropped);
}

/// No TOML document starts with a brace or a slash.
Node read_document(std::string_view text, const std::string& source) {
  const std::size_t first = text.find_first_not_of(" \t\r\n");
  const bool is_json =
      first != std::string_view::npos && (text[first] == '{' || text[first] == '/');
  return is_json ? read_json(text, source) : read_toml(text, source);
}

}  // namespace

Scenario load_scenario(const std::string& path, const std::vector<std::string>& overrides) {
  LineReader lines(path);
  std::string text;
  for (std::string line; lines.next(line);) {
    text.append(line).push_back('\n');
    if (text.size() > kMaxScenarioBytes) {
      throw InputError("a scenario is at most 16 MiB",
                       "Keep samples in a data file; see data.path.", lines.location());
    }
  }
  return parse_scenario(text, path, overrides);
}

Scenario parse_scenario(std::string_view text, const std::string& path,
                        const std::vector<std::string>& overrides) {
  Node document = read_document(text, escape_controls(path));
  for (const std::string& assignment : overrides) apply_override(document, assignment);
  Scenario scenario{.path = path};
  Section::read(document, scenario.locations, [&](Section& top) { scenario_keys(top, scenario); });
  scenario.steps = step_count_of(scenario);
  return scenario;
}

std::string to_toml(const Scenario& scenario) {
  Scenario copy = scenario;
  return write_toml(
      Section::write(copy.locations, [&](Section& top) { scenario_keys(top, copy); }));
}

}  // namespace shardsim::sim
