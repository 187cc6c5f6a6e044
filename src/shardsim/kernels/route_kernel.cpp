#include "shardsim/kernels/route_kernel.h"

#include <fmt/core.h>

#include <utility>

namespace shardsim {
namespace {

std::string name_of_bag(const BagPlace& place) {
  return fmt::format(R"(step {}, feature "{}", {} {})", place.step, place.key.name,
                     place.key.inverse.size() > 0 ? "bag" : "sample",
                     place.bag - place.key.bags.begin);
}

}  // namespace

bool LookupRoute::surely_accepts(const KeyedJaggedTensor::Key& key) const {
  const auto& processor = table.feature_processor;
  return key.bounds &&
         (table.managed_collision || table.bounds_check != BoundsCheck::Error ||
          std::cmp_less(key.bounds->largest_id, table.num_embeddings)) &&
         (!processor || processor->truncate || key.bounds->longest_bag <= processor->max_length);
}

bool LookupRoute::sends_whole(const KeyedJaggedTensor::Key& key) const {
  const auto& processor = table.feature_processor;
  return key.bounds && surely_accepts(key) && row_shard_count == 1 && !table.use_index_dedup &&
         !skips_empty_bags(key) && (!processor || key.bounds->longest_bag <= processor->max_length);
}

void check_route_operands(const RouteTable& table, const KeyedJaggedTensor& batch,
                          const std::vector<KeyedJaggedTensor::Key>& keys,
                          const RoutedIds& routed) {
  require_size("keys to route", count_of(keys), count_of(table.lookups));
  require_size("routed counts", routed.counts.size(),
               PieceCounts::kSize * count_of(table.piece_widths));
  require_size("replaced counts", routed.replaced_ids.size(), count_of(keys));
  for (const KeyedJaggedTensor::Key& key : keys) {
    require_within("bags of the batch", key.bags, batch.lengths().size());
    require_within("ids of the batch", key.ids, batch.values().size());
  }
  const std::int64_t room = routed.ids.size();
  if (!routed.weights.empty()) require_size("routed weights", routed.weights.size(), room);
  if (!routed.filled_bags.empty()) require_size("filled bags", routed.filled_bags.size(), room);
  if (!routed.vector_offsets.empty()) {
    require_size("vector offsets", routed.vector_offsets.size(), room);
  }
}

Work route_work(const KeyedJaggedTensor& batch, const RoutedIds& routed, std::int64_t step) {
  return {.label = "route ids",
          .reads = batch.regions(),
          .writes = {routed.counts.region(), routed.lengths.region(), routed.ids.region(),
                     routed.weights.region(), routed.vector_offsets.region(),
                     routed.filled_bags.region(), routed.replaced_ids.region(),
                     routed.offsets.region()},
          .step = step};
}

void refuse_long_bag(const BagPlace& place, std::int64_t length) {
  throw InputError(
      fmt::format("{}: a bag of {} ids is longer than max_length {}", name_of_bag(place), length,
                  place.route.table.feature_processor.value().max_length),
      "Raise the feature processor's max_length, or set its truncate = true.");
}

void refuse_id(const BagPlace& place, std::int64_t id) {
  const TableConfig& table = place.route.table;
  throw InputError(
      fmt::format(R"({}: id {} is outside table "{}", which has {} rows)", name_of_bag(place), id,
                  table.name, table.num_embeddings),
      R"(Raise num_embeddings, or set the table's bounds_check to "replace" or "modulo".)");
}

}  // namespace shardsim
