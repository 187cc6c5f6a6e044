#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>

#include "shardsim/core/observer.h"

// Every check, with all that the judge and the reports know about it. A new one needs an entry here
// and a file of its name. If it looks at layouts, outputs or state, the entry's hook feeds it.
namespace shardsim::sim {

/// What the ranks can show of themselves, beyond their outputs.
struct Capabilities {
  bool layouts = false;
  bool state = false;
  bool remapped = false;
  bool residents = false;
};

namespace checks {

class CheckResults;
class Layouts;
struct ModelUnderTest;
struct RankStep;
struct Site;

/// Gets the layouts of all ranks, or of those that published before the run ended.
using LayoutsHook = void(const ModelUnderTest& tested, const Layouts& layouts,
                         CheckResults& results);
/// Gets one rank's well-formed outputs, and the unfused reference's if there are any.
using OutputsHook = void(const RankStep& at, const OutputProduced& output,
                         const OutputProduced* unfused, CheckResults& results);
/// Gets one rank's well-formed state, which the oracle has taken on. The unfused reference's is
/// null if it is identical, or if there is none.
using StateHook = void(const ModelUnderTest& tested, const Site& site, const StateReported& state,
                       const StateReported* unfused, CheckResults& results);

LayoutsHook check_global_size_agreement;
LayoutsHook check_exact_cover;
OutputsHook check_reference_forward;
OutputsHook check_output_parity;
StateHook check_state_parity;

/// In the order of reports.
enum class Check : std::uint8_t {
  Preflight,
  GlobalSizeAgreement,
  ExactCover,
  ShapeInvariants,
  IdRouting,
  LosslessIntegers,
  ReferenceForward,
  ReferenceUpdate,
  FusedKernelParity,
  ReplicaAgreement,
  CollectiveMatch,
  NoDeadlock,
  RankError,
  HappensBefore,
  DevicePlacement,
  EvictionReset,
  ReadOnly,
  ExactlyOnce,
  CheckpointRoundtrip,
  Count,
};
inline constexpr auto kCheckCount = static_cast<std::size_t>(Check::Count);

struct CheckInfo {
  Check check = Check::Count;
  std::string_view name;
  /// Why it is skipped if it could not have failed.
  std::string_view skip_reason = "the ranks reported nothing to compare";
  /// It also compares what lies still, so it passes only once the event that it is about is noted.
  bool awaits_event = false;
  bool needs_simulator = false;
  /// Why it compares nothing of a target, unless that has declared `target_capability`.
  std::string_view target_reason;
  bool Capabilities::*target_capability = nullptr;
  LayoutsHook* on_layouts = nullptr;
  OutputsHook* on_outputs = nullptr;
  StateHook* on_state = nullptr;
};

inline constexpr std::string_view kTargetHasNoLayouts = "the target reports no layouts";
inline constexpr std::string_view kTargetHasNoState = "the target reports no state";
inline constexpr std::string_view kHiddenInTarget = "it cannot be seen from outside a target";

inline constexpr std::array<CheckInfo, kCheckCount> kChecks = {{
    {.check = Check::Preflight, .name = "preflight"},
    {.check = Check::GlobalSizeAgreement,
     .name = "global-size-agreement",
     .target_reason = kTargetHasNoLayouts,
     .target_capability = &Capabilities::layouts,
     .on_layouts = check_global_size_agreement},
    {.check = Check::ExactCover,
     .name = "exact-cover",
     .target_reason = kTargetHasNoLayouts,
     .target_capability = &Capabilities::layouts,
     .on_layouts = check_exact_cover},
    {.check = Check::ShapeInvariants, .name = "shape-invariants"},
    {.check = Check::IdRouting,
     .name = "id-routing",
     .skip_reason = "no batch had any ids",
     .target_reason = "the target reported no remapped ids"},
    {.check = Check::LosslessIntegers,
     .name = "lossless-integers",
     .skip_reason = "no id was above 2^24, so none could lose bits",
     .awaits_event = true,
     .target_reason = "the target reported no residents"},
    {.check = Check::ReferenceForward,
     .name = "reference-forward",
     .skip_reason = "no batch had any outputs",
     .on_outputs = check_reference_forward},
    {.check = Check::ReferenceUpdate,
     .name = "reference-update",
     .skip_reason = "no update was large enough to tell from none",
     .awaits_event = true,
     .target_reason = kTargetHasNoState,
     .target_capability = &Capabilities::state},
    {.check = Check::FusedKernelParity,
     .name = "fused-kernel-parity",
     .skip_reason = "no twin with the other kernel had anything to compare",
     .target_reason = "a target runs one kernel",
     .on_outputs = check_output_parity,
     .on_state = check_state_parity},
    {.check = Check::ReplicaAgreement,
     .name = "replica-agreement",
     .skip_reason = "nothing was replicated across ranks",
     .target_reason = kTargetHasNoState,
     .target_capability = &Capabilities::state},
    {.check = Check::CollectiveMatch,
     .name = "collective-match",
     .skip_reason = "no collective was matched",
     .target_reason = kHiddenInTarget},
    {.check = Check::NoDeadlock, .name = "no-deadlock"},
    {.check = Check::RankError, .name = "rank-error"},
    {.check = Check::HappensBefore,
     .name = "happens-before",
     .skip_reason = "no two streams used one buffer",
     .awaits_event = true,
     .needs_simulator = true,
     .target_reason = kHiddenInTarget},
    {.check = Check::DevicePlacement,
     .name = "device-placement",
     .skip_reason = "no operand was tracked",
     .needs_simulator = true,
     .target_reason = kHiddenInTarget},
    {.check = Check::EvictionReset,
     .name = "eviction-reset",
     .skip_reason = "no trained row was evicted",
     .awaits_event = true,
     .target_reason = "the target reports no residents",
     .target_capability = &Capabilities::residents},
    {.check = Check::ReadOnly,
     .name = "read-only",
     .skip_reason = "no step evaluated",
     .target_reason = kTargetHasNoState,
     .target_capability = &Capabilities::state},
    {.check = Check::ExactlyOnce, .name = "exactly-once", .target_reason = kHiddenInTarget},
    {.check = Check::CheckpointRoundtrip,
     .name = "checkpoint-roundtrip",
     .skip_reason = "no checkpoint was saved or loaded"},
}};

static_assert(
    [] {
      for (std::size_t index = 0; index < kCheckCount; ++index) {
        if (kChecks[index].check != static_cast<Check>(index)) return false;
      }
      return true;
    }(),
    "kChecks needs an entry for each Check, in the same order");

[[nodiscard]] constexpr std::string_view name_of_check(Check check) {
  return kChecks[static_cast<std::size_t>(check)].name;
}

}  // namespace checks

inline constexpr auto kCheckNames = [] {
  std::array<std::string_view, checks::kCheckCount> names;
  std::ranges::transform(checks::kChecks, names.begin(), &checks::CheckInfo::name);
  return names;
}();

}  // namespace shardsim::sim
