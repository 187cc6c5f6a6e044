#include "shardsim/scenario/batch_source.h"

namespace shardsim::sim {

std::unique_ptr<BatchSource> make_file_source(const Scenario& scenario, std::int64_t) {
  throw EnvironmentError("this build cannot read the data file " + scenario.data.path);
}

}  // namespace shardsim::sim
