#include "shardsim/core/jagged_batch.h"

#include <algorithm>
#include <utility>

#include "shardsim/core/error.h"

namespace shardsim {

void JaggedBatch::add(std::string key, const std::vector<std::vector<std::int64_t>>& bags,
                      const std::vector<std::vector<float>>& id_weights,
                      std::vector<std::int64_t> inverse) {
  const auto size_of = [](const auto& bag) { return bag.size(); };
  if (!id_weights.empty() && !std::ranges::equal(bags, id_weights, {}, size_of, size_of)) {
    throw InputError("the weights of \"" + key + "\" are not shaped like its bags",
                     "Give a list for each bag with a weight for each id, or no weights at all.");
  }
  const bool weighted = !weights.empty() || !id_weights.empty();
  if (weighted) weights.resize(values.size(), 1.0F);
  for (const auto& bag : bags) {
    lengths.push_back(static_cast<std::int32_t>(bag.size()));
    values.insert(values.end(), bag.begin(), bag.end());
  }
  for (const auto& bag : id_weights) weights.insert(weights.end(), bag.begin(), bag.end());
  if (weighted && id_weights.empty()) weights.resize(values.size(), 1.0F);

  if (keys.empty()) stride = inverse.empty() ? count_of(bags) : count_of(inverse);
  keys.push_back(std::move(key));
  stride_per_key.push_back(count_of(bags));
  inverse_indices.push_back(std::move(inverse));
}

}  // namespace shardsim
