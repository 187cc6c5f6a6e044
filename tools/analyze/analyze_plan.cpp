#include "tools/analyze/analyze_plan.h"

#include <algorithm>
#include <cctype>

#include "shardsim/core/text.h"
#include "shardsim/scenario/format/values.h"

namespace shardsim::cli {
namespace {

void add_table_overrides(const TableConfig& given, const TableConfig& advised, std::size_t index,
                         std::vector<std::string>& overrides) {
  const bool has_plain_name = std::ranges::all_of(
      given.name, [](unsigned char letter) { return std::isalnum(letter) != 0 || letter == '_'; });
  const std::string table = "tables." + (has_plain_name ? given.name : std::to_string(index));
  const auto set = [&](const char* key, const sim::Node& value) {
    overrides.push_back(table + "." + key + "=" + sim::write_toml_value(value));
  };
  set("pooling_factor", sim::encode(advised.pooling_factor));
  if (advised.sharding_types != given.sharding_types) {
    set("sharding_types", sim::encode(advised.sharding_types));
  }
  if (advised.row_sizes != given.row_sizes) set("row_sizes", sim::encode(advised.row_sizes));
}

}  // namespace

void add_plan_advice(sim::AnalysisReport& report, const sim::Scenario& scenario,
                     const std::vector<std::string>& overrides) {
  const EmbeddingsConfig config = sim::embeddings_of(scenario);
  sim::AdvisedPlan plan{.command = {"plan", scenario.path}};
  try {
    plan.advice = analysis::advise_plan(config, sim::world_of(scenario), report.profile);
  } catch (const ConfigError& error) {
    report.warnings.push_back("no plan fits the measured bag lengths: " + error.cause() + ". " +
                              error.remedy());
    return;
  }
  std::vector<std::string> unmeasured;
  for (std::size_t index = 0; index < config.tables.size(); ++index) {
    if (std::ranges::binary_search(plan.advice.measured_tables, index)) {
      add_table_overrides(config.tables[index], plan.advice.config.tables[index], index,
                          plan.overrides);
    } else {
      unmeasured.push_back(excerpt(config.tables[index].name));
    }
  }
  if (!unmeasured.empty()) {
    report.warnings.push_back(
        "these tables read features that were not measured, and are planned "
        "as before: " +
        shardsim::joined(unmeasured, ", "));
  }
  if (plan.overrides.empty()) return;
  for (const std::vector<std::string>& changes : {overrides, plan.overrides}) {
    for (const std::string& change : changes)
      plan.command.insert(plan.command.end(), {"--set", change});
  }
  report.plan = std::move(plan);
}

}  // namespace shardsim::cli
