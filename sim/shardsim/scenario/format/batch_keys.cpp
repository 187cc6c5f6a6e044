#include "shardsim/core/text.h"
#include "shardsim/scenario/format/keys.h"

namespace shardsim::sim {
namespace {

/// `Written` is the type that each value is read as, which for an id is any 64-bit pattern.
template <typename Written, typename T>
void decode_bags(const Node& node, const std::string& path, std::vector<std::vector<T>>& bags) {
  constexpr const char* kRemedy = "Write one list for each sample, as in [[1, 2], [], [3]].";
  if (node.kind != Node::Kind::List) refuse_value(node, path, "a list of bags", kRemedy);
  for (const Node& bag : node.children) {
    const std::string bag_path = path + "[" + std::to_string(bags.size()) + "]";
    if (bag.kind != Node::Kind::List) refuse_value(bag, bag_path, "a bag", kRemedy);
    std::vector<Written> values;
    decode(bag, bag_path, kAnySign, values);
    bags.emplace_back(values.begin(), values.end());
  }
}

void decode_inverse(const Node& node, const std::string& path, std::vector<std::int64_t>& inverse) {
  decode(node, path, {}, inverse);
}

/// A table whose keys are the user's feature names. `features` comes first, and names them all.
template <typename T>
void per_feature_key(Section& keys, std::string_view key, LiteralBatch& batch,
                     T LiteralFeature::*member,
                     void (*decode_member)(const Node&, const std::string&, T&)) {
  const bool names_features = key == "features";
  const Node* given = keys.peek(key);
  keys.child(key, [&](Section& by_name) {
    if (!by_name.reading()) {
      for (const auto& [name, feature] : batch.features) {
        if (names_features || !(feature.*member).empty())
          by_name.put(name, encode(feature.*member));
      }
    } else if (given != nullptr) {
      for (const Node& node : given->children) {
        if (!names_features && !batch.features.contains(node.key)) {
          throw InputError(keys.path_of(key) + " names " + excerpt(node.key) +
                               ", which is not among the batch's features",
                           "Give its ids under features, or remove it.", node.location());
        }
        decode_member(*by_name.take(node.key), by_name.path_of(node.key),
                      batch.features[node.key].*member);
      }
    }
  });
}

}  // namespace

void batch_keys(Section& top, Scenario& scenario) {
  top.list("batches", scenario.batches, [&](Section& keys, std::size_t i) {
    LiteralBatch& batch = scenario.batches[i];
    keys.field("step", batch.step, 0, {.max = 1'000'000});
    keys.field("rank", batch.rank, 0);
    per_feature_key(keys, "features", batch, &LiteralFeature::bags,
                    decode_bags<std::uint64_t, std::int64_t>);
    per_feature_key(keys, "weights", batch, &LiteralFeature::weights, decode_bags<float, float>);
    per_feature_key(keys, "inverse_indices", batch, &LiteralFeature::inverse_indices,
                    decode_inverse);
  });
}

}  // namespace shardsim::sim
