#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "shardsim/core/config.h"
#include "shardsim/device/keyed_jagged_tensor.h"
#include "shardsim/plan/routing.h"

namespace shardsim {

/// How one lookup's ids are checked and split. A *piece* is the part of a lookup that one shard
/// serves; routing sorts a batch by piece.
struct LookupRoute {
  std::int32_t lookup = 0;
  std::string feature;
  TableConfig table;
  Router router;
  std::int32_t row_shard_count = 1;
  std::vector<std::int32_t> pieces;  ///< By column block, then by row shard.
  bool may_skip_empty_bags = false;

  /// Whether the pieces answer only the bags that have ids of theirs. On many ranks most have none,
  /// and answering those too would make traffic grow with the square of the ranks.
  [[nodiscard]] bool skips_empty_bags(const KeyedJaggedTensor::Key& key) const {
    return may_skip_empty_bags && key.inverse.size() == 0;
  }

  /// Whether the key's bounds show that routing will refuse nothing.
  [[nodiscard]] bool surely_accepts(const KeyedJaggedTensor::Key& key) const;
  /// Whether they also show that each piece gets all of the key, so that the host knows its counts.
  [[nodiscard]] bool sends_whole(const KeyedJaggedTensor::Key& key) const;
};

struct RouteTable {
  std::vector<LookupRoute> lookups;
  std::vector<std::int64_t> piece_widths;
};

/// A piece's counts, as they lie in a tensor.
struct PieceCounts {
  static constexpr std::int64_t kSize = 3;

  std::int64_t bags = 0;
  std::int64_t ids = 0;
  std::int64_t answers = 0;  ///< The vectors that the piece's owner is to send back.

  [[nodiscard]] static PieceCounts read(std::span<const std::int64_t> counts, std::int64_t piece) {
    const auto own = part_of(counts, {kSize * piece, kSize * (piece + 1)});
    return {own[0], own[1], own[2]};
  }
  void write(std::span<std::int64_t> counts, std::int64_t piece) const {
    std::ranges::copy(std::array{bags, ids, answers},
                      part_of(counts, {kSize * piece, kSize * (piece + 1)}).begin());
  }
};

/// A batch sorted by piece. Each piece has all its feature's bags, with the ids that it owns.
struct RoutedIds {
  Tensor<std::int64_t> counts;  ///< PieceCounts.
  Tensor<std::int32_t> lengths;
  Tensor<std::int64_t> ids;  ///< May have unused room at its end, as may `weights`.
  /// Left empty, or filled with the batch's weights, or with positions for a feature processor.
  Tensor<float> weights;
  /// Left empty, or filled for sequence lookups: for each lookup, column block and id of the batch,
  /// where its vector starts among the vectors of `ids` laid end to end.
  Tensor<std::int64_t> vector_offsets;
  /// Left empty, or as long as `ids`. Where a piece that skips empty bags has its ids, this has the
  /// numbers, within the key, of its other bags.
  Tensor<std::int64_t> filled_bags;
  Tensor<std::int64_t> replaced_ids;  ///< One count for each lookup of the route table.
  /// Left empty, or filled with the prefix sums of `lengths`. Only where all keys have bounds.
  Tensor<std::int64_t> offsets;
};

/// The kernels of input distribution.
class RouteKernel {
 public:
  virtual ~RouteKernel() = default;

  /// Fills `routed`. `keys` has the batch's key for each lookup of the table. The work throws
  /// InputError for an id out of range or a bag over a feature processor's length, unless the
  /// lookup's table asks for something else.
  virtual void route(Stream& stream, std::shared_ptr<const RouteTable> table,
                     const KeyedJaggedTensor& batch, std::vector<KeyedJaggedTensor::Key> keys,
                     const StepInfo& step, const RoutedIds& routed) const = 0;

  /// Prefix sums, from 0 to the total.
  [[nodiscard]] virtual Tensor<std::int64_t> offsets_of(
      Stream& stream, const Tensor<std::int32_t>& lengths) const = 0;

  /// The offsets of `kept_count` bags: all but the empty ones within the ascending ranges
  /// `skipping`.
  [[nodiscard]] virtual Tensor<std::int64_t> without_empty_bags(Stream& stream,
                                                                const Tensor<std::int64_t>& offsets,
                                                                std::vector<Range> skipping,
                                                                std::int64_t kept_count) const = 0;
};

[[nodiscard]] std::shared_ptr<const RouteKernel> make_cpu_route_kernel();

// What every device's RouteKernel refuses, and in which words.

/// Throws ShapeError unless the operands of `RouteKernel::route` fit each other.
void check_route_operands(const RouteTable& table, const KeyedJaggedTensor& batch,
                          const std::vector<KeyedJaggedTensor::Key>& keys, const RoutedIds& routed);

/// The work of `RouteKernel::route`, with nothing to run yet.
[[nodiscard]] Work route_work(const KeyedJaggedTensor& batch, const RoutedIds& routed,
                              std::int64_t step);

/// A bag of the batch, for an error to name.
struct BagPlace {
  std::int64_t step;
  const LookupRoute& route;
  const KeyedJaggedTensor::Key& key;
  std::int64_t bag;
};

[[noreturn]] void refuse_long_bag(const BagPlace& place, std::int64_t length);
[[noreturn]] void refuse_id(const BagPlace& place, std::int64_t id);

}  // namespace shardsim
