#pragma once

#include <cstddef>
#include <span>
#include <string_view>

#include "shardsim/comm/matching.h"

namespace shardsim::sim::runtime {

/// One member's valid side of a collective. The allocations that its regions name may be gone.
struct Contribution {
  Collective collective;
  CollectiveSummary summary;
  const std::byte* send = nullptr;
  std::byte* receive = nullptr;
};

/// Throws CollectiveMismatchError unless all who are there (not null) issued the same collective.
void require_agreement(std::string_view group, std::span<const Contribution* const> members);

/// Checks the members against each other, then moves the payload, in time linear in segments and
/// bytes. Given a GPU, it makes the copies; the host still does the sums. Throws
/// CollectiveMismatchError.
void complete_collective(std::string_view group, std::span<const Contribution* const> members,
                         GpuQueue* gpu = nullptr);

}  // namespace shardsim::sim::runtime
