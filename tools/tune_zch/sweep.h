#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "tools/tune_zch/trial.h"

// Which settings are tried, and which is chosen. Choices see only the earlier steps, and never a
// measured time, so they repeat.
namespace shardsim::sim::tuning {

/// Hit rates that are this close count as equally good.
inline constexpr double kCloseHitRate = 0.005;

/// The best that any policy could do with so many slots.
struct SizeBound {
  std::int64_t slots = 0;
  HitBound bound;
};

/// MCH under TorchRec's rules: a capped history, no fallback rows, routing by input_hash_size.
struct TorchRecTrials {
  std::vector<Trial> trials;
  std::size_t chosen = 0;
  Trial default_routing;  ///< The chosen settings, with input_hash_size left at 2^63 - 1.

  [[nodiscard]] const Trial& recommended() const { return trials[chosen]; }
};

struct FeatureTuning {
  std::string feature;
  IdProfile profile;
  HitBound unlimited;            ///< With a slot for every id.
  std::vector<SizeBound> sizes;  ///< Ascending.
  std::vector<Trial> trials;
  std::size_t chosen = 0;
  TorchRecTrials torchrec;

  [[nodiscard]] const Trial& recommended() const { return trials[chosen]; }
  [[nodiscard]] const HitBound& bound_at(std::int64_t slots) const;
  /// The first trial with the most hits in the later steps.
  [[nodiscard]] const Trial& best_later() const;
  /// Whether the choice is within twice kCloseHitRate of that one; nothing without later ids.
  [[nodiscard]] std::optional<bool> is_confirmed() const;
};

[[nodiscard]] FeatureTuning tune_feature(const IdStream& stream, const Options& options);

struct Tuning {
  Options options;
  Replayed data;
  std::vector<FeatureTuning> features;
};

[[nodiscard]] Tuning tune(const Options& options);

}  // namespace shardsim::sim::tuning
