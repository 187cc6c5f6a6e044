#include <charconv>

#include "shardsim/scenario/format/keys.h"

namespace shardsim::sim {
namespace {

DeviceId decode_device(const Node& list, const std::string& path, std::string_view text) {
  const std::size_t colon = text.find(':');
  const auto kind = parse_name<DeviceKind>(text.substr(0, colon));
  DeviceId device{kind.value_or(DeviceKind::Host), 0};
  bool is_legal = device.kind != DeviceKind::Host;
  if (colon != std::string_view::npos) {
    const char* end = text.data() + text.size();
    const auto parsed = std::from_chars(text.data() + colon + 1, end, device.index);
    is_legal = is_legal && parsed.ec == std::errc() && parsed.ptr == end && device.index >= 0;
  }
  if (is_legal) return device;
  refuse_value(list, path, "a list of devices", R"(Write each as "cpu", "cpu:1" or "cuda:0".)");
}

void device_map_key(Section& keys, std::vector<DeviceId>& devices) {
  std::vector<std::string> names;
  names.reserve(devices.size());
  for (const DeviceId device : devices) names.push_back(to_string(device));
  keys.field("device_map", names, {});
  if (!keys.reading()) return;
  for (const std::string& name : names) {
    devices.push_back(decode_device(*keys.peek("device_map"), keys.path_of("device_map"), name));
  }
}

}  // namespace

void pool_keys(Section& top, Scenario& scenario) {
  top.list("pools", scenario.pools, [&](Section& keys, std::size_t index) {
    PoolConfig& pool = scenario.pools[index];
    keys.required("name", pool.name);
    keys.required("pool_size", pool.pool_size, kAtLeastOne);
    keys.field("dim", pool.dim, 0);
    keys.list("feature_max_lengths", pool.feature_max_lengths, [&](Section& own, std::size_t i) {
      own.required("name", pool.feature_max_lengths[i].name);
      own.required("max_length", pool.feature_max_lengths[i].max_length);
    });
    keys.alias("is_weighted", "weighted");
    keys.field("weighted", pool.weighted, false);
    keys.field("sharding_type", pool.sharding_type, PoolSharding::RowWise);
    device_map_key(keys, pool.device_map);
  });
}

}  // namespace shardsim::sim
