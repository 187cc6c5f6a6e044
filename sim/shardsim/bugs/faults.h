#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "shardsim/bugs/rank_parts.h"

// The faulty substitutes, by the part that they replace, and what they share.
namespace shardsim::sim::faults {

struct Fault {
  std::string_view bug;  ///< Its folder under fixtures/bugs/.
  void (*apply)(RankParts& parts) = nullptr;
  const char* dropped_wait = nullptr;
};

[[nodiscard]] std::vector<Fault> plan_faults();
[[nodiscard]] std::vector<Fault> router_faults();
[[nodiscard]] std::vector<Fault> kernel_faults();
[[nodiscard]] std::vector<Fault> remapper_faults();
[[nodiscard]] std::vector<Fault> pipeline_faults();
[[nodiscard]] std::vector<Fault> communicator_faults();
[[nodiscard]] std::vector<Fault> codec_faults();
[[nodiscard]] std::vector<Fault> device_faults();

/// The plan that the parts would run as they are now.
[[nodiscard]] ShardingPlan plan_of(const RankParts& parts);

/// Calls `hook` once the embeddings exist, with the stream that they were made on.
void after_building(RankParts& parts, std::function<void(Stream&, ShardedEmbeddings&)> hook);

/// Whether the samples of the batch share bags, so that its features may differ in size.
[[nodiscard]] bool is_variable(const KeyedJaggedTensor& batch);

}  // namespace shardsim::sim::faults
