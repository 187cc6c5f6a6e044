#pragma once

#include <cstdint>

namespace shardsim {

/// What overlaps the step of batch i. All but `SemiSync` give `None`'s results, bit for bit.
enum class PipelineType : std::uint8_t {
  None,        ///< Nothing: one stream.
  Base,        ///< The copy of i + 1.
  SparseDist,  ///< The input distribution of i + 1, and the copy of i + 2.
  Prefetch,    ///< As `SparseDist`, and the loading of i + 1's rows into a cache.
  SemiSync,    ///< As `SparseDist` one batch further on; i + 1 is looked up before i's update.
  Staged,      ///< Copy and input distribution, as the stages of a StagedPipeline.
  Eval,        ///< As `SparseDist`, and every batch evaluates.
};

}  // namespace shardsim
