#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "shardsim/data/analyzer/analysis.h"

namespace shardsim::analysis {

/// What a worker says of its part, in parts/workerN.json.
struct PartManifest {
  Worker worker;
  Range samples;
  std::vector<std::int64_t> id_counts;     ///< By feature.
  std::vector<std::int64_t> longest_bags;  ///< By feature.
  std::uint64_t checksum = 0;              ///< Of those two and the numbers in the part's datasets.
};

/// "parts/worker3", with which the names of that worker's files start.
[[nodiscard]] std::string part_stem(std::int32_t worker_id);

/// It also records the job, so that a merge can tell whether the part is of its own.
[[nodiscard]] std::string part_manifest_text(const Job& job, const PartManifest& part);

/// The manifests of all workers, in order. Throws InputError unless they are all there, all of this
/// job, and cover its samples. Those of workers beyond a given `worker_count` are left alone.
[[nodiscard]] std::vector<PartManifest> read_part_manifests(
    const Job& job, std::optional<std::int32_t> worker_count);

/// Throws InputError, with the advice to run the worker again.
[[noreturn]] void refuse_part(const Job& job, std::int32_t worker_id, const std::string& cause);

}  // namespace shardsim::analysis
