#include "shardsim/checks/judge/digest.h"

#include <bit>
#include <span>

#include "shardsim/core/random.h"

namespace shardsim::sim::checks {
namespace {

enum class DigestPart : std::uint8_t { Outputs, Rows, PositionWeights };

Random digest_root(DigestPart part) { return Random(0).at(part); }

std::uint64_t digest_values(Random place, std::int64_t first_column,
                            std::span<const float> values) {
  std::uint64_t digest = 0;
  auto column = static_cast<std::uint64_t>(first_column);
  for (const float value : values) {
    // Adding zero makes -0 into 0: the sign of a zero sum depends on how it was split.
    digest += place.at(column++ << 32U | std::bit_cast<std::uint32_t>(value + 0.0F)).bits();
  }
  return digest;
}

std::uint64_t digest_shard(Random replica, const oracle::ShardModel& shard) {
  const oracle::RowShape shape = shard.shape();
  const std::int64_t column = shard.columns().begin;
  std::uint64_t digest = 0;
  for (const auto& [row, known] : shard.touched()) {
    const Random place = replica.at(shard.rows().begin + row);
    const std::span values(known.values);
    digest += digest_values(place.at(0), column, values.first(shape.weights));
    digest += digest_values(place.at(1), column, values.subspan(shape.weights, shape.momentum1));
    digest += digest_values(place.at(2), column, values.last(shape.exp_avg_sq));
  }
  return digest;
}

}  // namespace

std::uint64_t digest_outputs(const ModelUnderTest& tested, const ModelledStep& step, Rank rank,
                             const std::vector<Vectors>& outputs) {
  const std::int64_t first_sample = step.inputs->ranks[rank].first_sample;
  std::uint64_t digest = 0;
  for (std::int32_t lookup = 0; lookup < tested.lookup_count(); ++lookup) {
    const oracle::RoutedFeature& routed = step.feature(tested.lookups[lookup], rank);
    const Vectors& output = outputs[lookup];
    const Random root = digest_root(DigestPart::Outputs).at(lookup);
    for (std::int64_t bag = 0; bag < (routed.pooled ? output.count : routed.bag_count()); ++bag) {
      const Range vectors = routed.pooled ? Range{bag, bag + 1}
                                          : Range{routed.kept_bags[bag], routed.kept_bags[bag + 1]};
      digest +=
          digest_values(root.at(first_sample + bag), 0,
                        std::span(output.values)
                            .subspan(vectors.begin * output.width, vectors.size() * output.width));
    }
  }
  return digest;
}

std::uint64_t digest_state(const ModelUnderTest& tested) {
  std::uint64_t digest = 0;
  for (std::int32_t table = 0; table < count_of(tested.models); ++table) {
    const oracle::TableModel& model = tested.models[table];
    for (std::int32_t replica = 0; replica < model.replica_count(); ++replica) {
      const Random root = digest_root(DigestPart::Rows).at(table).at(replica);
      for (std::int32_t block = 0; block < model.block_count(); ++block) {
        for (std::int32_t row_shard = 0; row_shard < model.row_shard_count(); ++row_shard) {
          digest += digest_shard(root, model.shard({replica, block, row_shard}));
        }
      }
    }
    const std::int32_t first_lookup = tested.first_lookups[table];
    for (std::int32_t lookup = first_lookup; lookup < tested.first_lookups[table + 1]; ++lookup) {
      digest += digest_values(digest_root(DigestPart::PositionWeights).at(lookup), 0,
                              model.position_weights(lookup - first_lookup));
    }
  }
  return digest;
}

}  // namespace shardsim::sim::checks
