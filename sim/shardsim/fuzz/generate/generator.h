#pragma once

#include <cstdint>
#include <initializer_list>
#include <set>
#include <vector>

#include "shardsim/core/names.h"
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
  template <typename T>
  [[nodiscard]] T one_of(const std::vector<T>& values) {
    return values[between(0, count_of(values) - 1)];
  }
  template <typename Enum>
  [[nodiscard]] Enum any() {
    return one_of(values_of<Enum>());
  }
  /// One of the first values of an enum. Use `any` for all, so that a new one is drawn too.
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
  Count,  ///< Not a feature.
};

using Features = std::set<Feature>;

/// `Slots`: the rows of a table under managed collision, which fill. `IdShift`: ids differ only
/// from that bit up.
enum class Dimension : std::uint8_t {
  None,
  Ranks,
  Tables,
  Steps,
  Batch,
  Bag,
  Width,
  Slots,
  Rows,
  IdShift
};

/// One size that is far beyond the usual.
struct Stretch {
  Dimension dimension = Dimension::None;
  std::int64_t size = 0;

  /// The time of a case grows with it.
  [[nodiscard]] bool is_costly() const {
    return dimension != Dimension::None && dimension < Dimension::Rows;
  }
  /// Its table is then narrow, and has one feature.
  [[nodiscard]] bool is_large() const { return is_costly() && size > 300; }
  [[nodiscard]] std::int64_t of(Dimension asked, std::int64_t usual) const {
    return dimension == asked ? size : usual;
  }
};

/// A few, a quarter or half of the features. Leaving the rest out altogether gives each of the
/// chosen ones far denser traffic than it would get if every case drew on all.
[[nodiscard]] Features choose_features(Choices& choices);

/// A small legal scenario on `world_size` ranks that leans toward edges: fewer rows than ranks, one
/// more or less than a multiple, empty ranks, hot ids. Its first table uses all of `features` that
/// go together, and the others some.
[[nodiscard]] Scenario generate_scenario(Choices& choices, std::int32_t world_size,
                                         const Features& features, const Stretch& stretch = {});

/// Appends a table that uses `features`, and how its bags are drawn, to a scenario whose world and
/// replication are settled.
void add_generated_table(Choices& choices, const Features& features, Scenario& scenario,
                         const Stretch& stretch = {});

/// Appends a copy of one of the scenario's tables, with features of its own. Most tables of a real
/// model are alike, and those are the ones that a library groups and can then confuse.
void add_alike_table(Choices& choices, Scenario& scenario);

/// One of the divisors of `number`.
[[nodiscard]] std::int32_t choose_divisor(Choices& choices, std::int32_t number);

/// Replaces a legal scenario's synthetic data by literal batches that no distribution would give:
/// ids at the ends of shards and of integer types, sizes that change from step to step, features
/// and whole batches left out, and bags that samples share in any order.
void generate_literal_batches(Choices& choices, Scenario& scenario);

/// About a second's worth.
inline constexpr std::int64_t kMostGeneratedWork = std::int64_t{1} << 23U;

/// At most how many weights the ranks of a synthetic scenario look up, counted once for each copy
/// of a table that has to learn of them. Time and memory both follow it.
[[nodiscard]] std::int64_t work_of(const Scenario& scenario);

/// Halves long bags, large batches and long runs until the work is within kMostGeneratedWork or all
/// are of ordinary size. Each large size is cheap alone, but together they can take minutes, which
/// a fuzzer cannot tell from a hang.
void limit_work(Scenario& scenario);

}  // namespace shardsim::sim
