// The parent asks for no C++ standard, so this compiles only if shardsim's target does.

#include "shardsim/scenario/format/format.h"
#include "shardsim/verify/run.h"

int main() {
  const auto scenario = shardsim::sim::parse_scenario(
      "tables = [{name = 't', num_embeddings = 9, embedding_dim = 4}]");
  return shardsim::sim::run_scenario(scenario).ok ? 0 : 1;
}
