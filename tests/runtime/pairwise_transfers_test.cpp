#include "shardsim/runtime/pairwise_transfers.h"

#include <gmock/gmock.h>

namespace shardsim::sim::runtime {
namespace {

/// Each member all-reduces its own values in place.
void reduce_pairwise(std::vector<std::vector<std::int32_t>>& values) {
  std::vector<Collective> collectives(values.size());
  std::vector<Payload> payloads;
  for (Rank member = 0; member < count_of(values); ++member) {
    const Region region{.size_bytes = values[member].size() * sizeof(std::int32_t)};
    collectives[member] = {.kind = CollectiveKind::AllReduce,
                           .type = ElementType::Int32,
                           .send = region,
                           .receive = region};
    auto* const bytes = reinterpret_cast<std::byte*>(values[member].data());
    payloads.push_back(
        {collectives[member], bytes, bytes, member, static_cast<Rank>(values.size())});
  }
  move_pairwise(payloads, nullptr);
}

TEST(PairwiseTransfers, sum_a_buffer_that_the_members_do_not_divide) {
  std::vector<std::vector<std::int32_t>> values = {
      {1, 2, 3, 4}, {10, 20, 30, 40}, {100, 200, 300, 400}};
  reduce_pairwise(values);
  EXPECT_THAT(values, testing::Each(testing::ElementsAre(111, 222, 333, 444)));
}

TEST(PairwiseTransfers, throw_where_a_send_has_no_receive) {
  std::vector<std::vector<std::int32_t>> values = {{1, 2, 3, 4}, {1, 2}};
  EXPECT_THROW(reduce_pairwise(values), InvariantError);
}

}  // namespace
}  // namespace shardsim::sim::runtime
