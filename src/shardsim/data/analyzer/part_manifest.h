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
  Range share;  ///< Of samples or of files, as the source is split.
  std::int64_t sample_count = 0;
  std::uint64_t share_digest = 0;
  std::string note;                        ///< The source's.
  std::vector<std::int64_t> id_counts;     ///< By feature.
  std::vector<std::int64_t> longest_bags;  ///< By feature.
  std::uint64_t checksum = 0;              ///< Of what was measured, the datasets too.
};

/// "parts/worker3", with which the names of that worker's files start.
[[nodiscard]] std::string part_stem(std::int32_t worker_id);

/// Of the files that the worker with this share reads, which for Metric::IdRarity are all.
[[nodiscard]] std::uint64_t digest_of_files_read(const Job& job, Range share);

/// It also records the job, so that a merge can tell whether the part is of its own.
[[nodiscard]] std::string part_manifest_text(const Job& job, const PartManifest& part);

/// The manifests of all workers, in order. Throws InputError unless they are all there, all of this
/// job, and cover its samples. Those of workers beyond a given `worker_count` are left alone.
[[nodiscard]] std::vector<PartManifest> read_part_manifests(
    const Job& job, std::optional<std::int32_t> worker_count);

/// Throws InputError, with the advice to run the worker again.
[[noreturn]] void refuse_part(const Job& job, std::int32_t worker_id, const std::string& cause);

}  // namespace shardsim::analysis
