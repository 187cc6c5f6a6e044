#pragma once

#include <cstdint>
#include <initializer_list>
#include <set>

#include "shardsim/core/random.h"
#include "shardsim/scenario/scenario.h"

namespace shardsim::sim {

/// Where a generator's decisions come from. Smaller numbers give simpler scenarios, so a property
/// library that shrinks the numbers shrinks the scenario.
class Choices {
 public:
  virtual ~Choices() = default;

  /// From `least` to `most`, both included.
  [[nodiscard]] virtual std::int64_t between(std::int64_t least, std::int64_t most) = 0;

  [[nodiscard]] bool one_in(std::int64_t count) { return between(1, count) == count; }
  template <typename T>
  [[nodiscard]] T one_of(std::initializer_list<T> values) {
    return values.begin()[between(0, count_of(values) - 1)];
  }
  /// Any value of an enum, up to `last`.
  template <typename Enum>
  [[nodiscard]] Enum up_to(Enum last) {
    return static_cast<Enum>(between(0, static_cast<std::int64_t>(last)));
  }
};

class SeededChoices final : public Choices {
 public:
  explicit SeededChoices(Random random) : random_(random) {}

  std::int64_t between(std::int64_t least, std::int64_t most) override {
    return least + random_.at(count_++).below(most - least + 1);
  }

 private:
  Random random_;
  std::int64_t count_ = 0;
};

/// What a scenario may use beyond pooled fp32 tables of the basic four sharding types under SGD.
enum class Feature : std::uint8_t {
  Hosts,
  ExplicitShards,
  Planner,
  Replicas,
  HugeTables,
  SharedFeatures,
  Weights,
  Sequences,
  VariableBatch,
  UnevenBatches,
  BadIds,
  Optimizers,
  Fp16Tables,
  QuantizedComms,
  PositionWeights,
  Mch,
  Mpzch,
  PlainHash,
  Evaluation,
  AlikeTables,
  ShuffledKeys,
  LiteralBatches,
  LargeSizes,
  SlowRank,
  Pools,
  Pipelines,
  Checkpoints,
};

inline constexpr Feature kLastFeature = Feature::Checkpoints;

using Features = std::set<Feature>;

/// A few, a quarter or half of the features. Leaving the rest out altogether gives each of the
/// chosen ones far denser traffic than it would get if every case drew on all.
[[nodiscard]] Features choose_features(Choices& choices);

/// A small legal scenario on `world_size` ranks that leans toward edges: fewer rows than ranks, one
/// more or less than a multiple, empty ranks, hot ids. Its first table uses all of `features` that
/// go together, and the others some.
[[nodiscard]] Scenario generate_scenario(Choices& choices, std::int32_t world_size,
                                         const Features& features);

}  // namespace shardsim::sim
