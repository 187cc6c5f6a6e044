#pragma once

#include <cstdint>
#include <vector>

#include "shardsim/kernels/route_kernel.h"

// What every device's RouteKernel refuses, and in which words.
namespace shardsim {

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
