#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "shardsim/core/config.h"

// What the library and the fuzzer know about each sharding type and each optimizer. Each table is a
// switch, so that an enumerator without an entry fails the build. The oracle and the check of plans
// do not read these tables: they state the same facts themselves, and so catch a wrong entry.
namespace shardsim {

/// Where the parts of one dimension of a table go.
enum class Spread : std::uint8_t {
  None,        ///< The dimension is not cut.
  OverGroup,   ///< To any ranks of the sharding group.
  WithinHost,  ///< To the ranks of one host.
  OverHosts,   ///< Each to a host, within which it is cut in the other dimension.
};

struct ShardingTraits {
  std::string_view name;
  Spread rows = Spread::None;
  Spread columns = Spread::None;
  /// The type that gives the same shards on a table or a cluster too small for this one to differ.
  std::optional<ShardingType> plainer;
};

/// A value that is no enumerator has no name.
[[nodiscard]] constexpr ShardingTraits traits_of(ShardingType type) {
  using enum ShardingType;
  using enum Spread;
  switch (type) {
    case DataParallel:
      return {"data_parallel"};
    case TableWise:
      return {"table_wise"};
    case RowWise:
      return {"row_wise", OverGroup};
    case ColumnWise:
      return {"column_wise", None, OverGroup, TableWise};
    case TableRowWise:
      return {"table_row_wise", WithinHost, None, TableWise};
    case TableColumnWise:
      return {"table_column_wise", None, WithinHost, ColumnWise};
    case GridShard:
      return {"grid_shard", WithinHost, OverHosts, TableRowWise};
  }
  return {};
}

[[nodiscard]] constexpr bool splits_rows(ShardingType type) {
  return traits_of(type).rows != Spread::None;
}

[[nodiscard]] constexpr bool splits_rows_within_host(ShardingType type) {
  return traits_of(type).rows == Spread::WithinHost;
}

[[nodiscard]] constexpr bool splits_columns(ShardingType type) {
  return traits_of(type).columns != Spread::None;
}

[[nodiscard]] constexpr bool shards_by_hosts(ShardingType type) {
  return splits_rows_within_host(type) || traits_of(type).columns == Spread::WithinHost;
}

enum class StateShape : std::uint8_t { None, PerRow, PerElement };

/// How many values of a state a row of `width` weights has.
[[nodiscard]] constexpr std::int64_t state_width(StateShape shape, std::int64_t width) {
  if (shape == StateShape::None) return 0;
  return shape == StateShape::PerRow ? 1 : width;
}

/// What an optimizer keeps: Adagrad's sum or the first moment, then the second moment.
struct OptimizerState {
  StateShape momentum1 = StateShape::None;
  StateShape exp_avg_sq = StateShape::None;
};

/// The fields of OptimizerConfig that an optimizer reads, beyond those that all of them do.
struct OptimizerParameters {
  bool eps = false;
  bool betas = false;
  bool weight_decay = false;
  bool weight_decay_mode = false;  ///< Its weight decay then applies only once a mode is set.
  bool max_norm = false;
  bool eta = false;
  bool momentum = false;
};

struct OptimizerTraits {
  std::string_view name;
  OptimizerState state;
  OptimizerParameters uses;
};

/// A value that is no enumerator has no name.
[[nodiscard]] constexpr OptimizerTraits traits_of(OptimizerType type) {
  using enum OptimizerType;
  using enum StateShape;
  constexpr OptimizerParameters kAdams{.eps = true, .betas = true, .weight_decay = true};
  switch (type) {
    case Sgd:
      return {"sgd"};
    case Adagrad:
      return {"adagrad", {PerElement}, {.eps = true}};
    case RowwiseAdagrad:
      return {"rowwise_adagrad",
              {PerRow},
              {.eps = true, .weight_decay = true, .weight_decay_mode = true, .max_norm = true}};
    case Adam:
      return {"adam", {PerElement, PerElement}, kAdams};
    case PartialRowwiseAdam:
      return {"partial_rowwise_adam", {PerElement, PerRow}, kAdams};
    case Lamb:
      return {"lamb", {PerElement, PerElement}, kAdams};
    case PartialRowwiseLamb:
      return {"partial_rowwise_lamb", {PerElement, PerRow}, kAdams};
    case Lars:
      return {"lars", {PerElement}, {.weight_decay = true, .eta = true, .momentum = true}};
  }
  return {};
}

[[nodiscard]] constexpr OptimizerState state_of(OptimizerType type) {
  return traits_of(type).state;
}

[[nodiscard]] constexpr bool decays_weights(const OptimizerConfig& config) {
  const OptimizerParameters uses = traits_of(config.type).uses;
  return uses.weight_decay && config.weight_decay != 0 &&
         (!uses.weight_decay_mode || config.weight_decay_mode != WeightDecayMode::None);
}

}  // namespace shardsim
