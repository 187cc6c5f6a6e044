#pragma once

#include <algorithm>
#include <map>
#include <string>

#include "shardsim/os/json_values.h"

namespace shardsim::sim::runtime {

/// The keys of every TCPStore and FileStore of a job. python/shardsim/torch/store.py builds their
/// methods on a read and a conditional write.
class KeyStore {
 public:
  [[nodiscard]] bool has_all(const Json& request) {
    const Values& values = stores_[request.at("store")];
    return std::ranges::all_of(request.at("keys"), [&](const Json& key) {
      return values.contains(key.get<std::string>());
    });
  }

  [[nodiscard]] Json read(const Json& request) {
    const Values& values = stores_[request.at("store")];
    const auto value_of = [&](const Json& key) { return value_in(values, key); };
    Json reply = {{"values", array_of(request.at("keys"), value_of)}};
    if (request.contains("lists")) {
      reply["keys"] = array_of(values, [](const auto& entry) { return entry.first; });
    }
    return reply;
  }

  /// Null stands for no value. Given "old", it writes only if that is still the value.
  [[nodiscard]] bool write(const Json& request) {
    Values& values = stores_[request.at("store")];
    const std::string key = request.at("key");
    if (request.contains("old") && request.at("old") != value_in(values, key)) return false;
    if (request.at("new").is_null()) {
      values.erase(key);
    } else {
      values[key] = request.at("new");
    }
    return true;
  }

 private:
  using Values = std::map<std::string, std::string>;

  static Json value_in(const Values& values, const std::string& key) {
    const auto found = values.find(key);
    return found == values.end() ? Json() : Json(found->second);
  }

  std::map<std::string, Values> stores_;
};

}  // namespace shardsim::sim::runtime
