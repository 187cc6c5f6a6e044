#include "shardsim/comm/matching.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <functional>
#include <limits>

#include "shardsim/comm/communicator.h"
#include "shardsim/core/half.h"
#include "shardsim/device/cpu_device.h"
#include "tests/comm/collective_examples.h"

namespace shardsim {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

TEST(SingleRank, every_collective_is_a_copy) {
  const auto stream = make_cpu_device(CpuStreams::Threaded)->create_stream("main");
  const auto world = make_single_rank_communicator();
  EXPECT_EQ(examples::wrong_collectives(*world, *stream), "");
  EXPECT_EQ(examples::wrong_collectives(*world->subgroup({0}, "self"), *stream), "");
}

TEST(SingleRank, must_expect_what_it_sends_itself) {
  const auto stream = make_cpu_device()->create_stream("main");
  EXPECT_THROW(examples::exchange_ids(*make_single_rank_communicator(), *stream,
                                      CollectiveKind::AllToAll, {1, 2}, {{0, 0, 2}}, {{0, 1, 2}}),
               CollectiveMismatchError);
}

TEST(Validation, refuses_each_way_that_a_side_can_be_misshapen) {
  const auto memory = allocate_host(64, "buffer");
  const Collective valid{.kind = CollectiveKind::AllToAll,
                         .label = "ids",
                         .type = ElementType::Int64,
                         .send = {memory.get(), 0, 24},
                         .receive = {memory.get(), 32, 32},
                         .send_segments = {{0, 0, 1}, {1, 0, 2}},
                         .receive_segments = {{1, 0, 4}}};
  validate_collective(valid, 0, 2);
  const auto expect_refusal = [&](const char* cause, const std::function<void(Collective&)>& edit) {
    Collective collective = valid;
    edit(collective);
    EXPECT_THAT([&] { validate_collective(collective, 0, 2); },
                ThrowsMessage<ShapeError>(HasSubstr(cause)));
  };
  expect_refusal("send segments have 4 elements, but the buffer has 3",
                 [](Collective& c) { c.send_segments[0].count = 2; });
  expect_refusal("receive segments have 0", [](Collective& c) { c.receive_segments.clear(); });
  expect_refusal("names peer 2", [](Collective& c) { c.receive_segments[0].peer = 2; });
  expect_refusal("names peer 0", [](Collective& c) { c.send_segments = {{1, 0, 2}, {0, 0, 1}}; });
  expect_refusal("has -1 elements", [](Collective& c) { c.send_segments[0].count = -1; });
  expect_refusal("segment of peer 1 has", [](Collective& c) {
    c.send_segments[1].count = std::numeric_limits<std::int64_t>::max();
  });
  expect_refusal("ends at byte 72", [](Collective& c) { c.receive.offset_bytes = 40; });
  expect_refusal("not whole int64", [](Collective& c) { c.send.size_bytes = 23; });
  expect_refusal("overlap", [](Collective& c) { c.receive.offset_bytes = 16; });
  expect_refusal("receive buffer has 4", [](Collective& c) { c.kind = CollectiveKind::AllReduce; });
  expect_refusal("the root is 2", [](Collective& c) {
    c.kind = CollectiveKind::Broadcast;
    c.root = 2;
  });
}

TEST(Validation, members_of_a_subgroup_ascend_and_include_the_caller) {
  const std::vector<Rank> parent = {1, 4, 6};
  EXPECT_EQ(subgroup_world_ranks(parent, {0, 2}, 2), (std::vector<Rank>{1, 6}));
  for (const std::vector<Rank>& members :
       {std::vector<Rank>{}, {0, 1}, {2, 0}, {2, 2}, {2, 3}, {-1, 2}}) {
    EXPECT_THROW(static_cast<void>(subgroup_world_ranks(parent, members, 2)), InvariantError);
  }
}

TEST(Matching, names_both_sides_whichever_field_differs) {
  const CollectiveSummary first{0, CollectiveKind::Broadcast, "a", ElementType::Fp32, 1, 2, 8};
  const auto expect_named = [&](const char* side, const auto& edit) {
    CollectiveSummary second = first;
    second.world_rank = 5;
    require_same_collective("g", first, second);
    edit(second);
    EXPECT_THAT([&] { require_same_collective("g", first, second); },
                ThrowsMessage<CollectiveMismatchError>(testing::AllOf(
                    HasSubstr(R"(rank 0 issued broadcast "a" of step 2 on 8 x fp32 from root 1)"),
                    HasSubstr("rank 5 issued"), HasSubstr(side))));
  };
  expect_named("all-reduce", [](auto& s) { s.kind = CollectiveKind::AllReduce; });
  expect_named(R"("b")", [](auto& s) { s.label = "b"; });
  expect_named("8 x int32", [](auto& s) { s.type = ElementType::Int32; });
  expect_named("root 5", [](auto& s) { s.root = 5; });
  expect_named("9 x fp32", [](auto& s) { s.count = 9; });
}

TEST(Matching, compares_totals_by_table_however_they_are_cut) {
  const CollectiveSummary side{.kind = CollectiveKind::AllToAll, .label = "ids"};
  const std::vector<Segment> sent = {{0, 0, 1}, {0, 0, 2}, {0, 1, 4}, {0, 2, 0}};
  require_same_counts("g", side, sent, side, std::vector<Segment>{{0, 0, 3}, {0, 1, 4}}, nullptr);
  const std::vector<Segment> same_sum = {{0, 0, 4}, {0, 1, 3}};
  EXPECT_THAT([&] { require_same_counts("g", side, sent, side, same_sum, nullptr); },
              ThrowsMessage<CollectiveMismatchError>(HasSubstr(R"(3 elements of table "#0")")));
}

TEST(Matching, lists_of_ranks_stay_short) {
  EXPECT_EQ(describe_ranks(std::vector<Rank>{3}), "rank 3");
  EXPECT_EQ(describe_ranks(std::vector<Rank>{0, 1, 2, 7}), "ranks 0-2, 7");
  EXPECT_EQ(describe_ranks(std::vector<Rank>{0, 2, 4, 6, 8, 10, 12, 14, 16, 18}),
            "ranks 0, 2, 4, 6, 8, 10, 12, 14 and 2 more");
}

template <typename T>
T sum_as(ElementType type, T sum, T term) {
  EXPECT_EQ(size_bytes_of(type), sizeof(T));
  add_elements(type, reinterpret_cast<std::byte*>(&sum), reinterpret_cast<std::byte*>(&term),
               sizeof(T));
  return sum;
}

TEST(Reduction, adds_in_each_type) {
  EXPECT_EQ(sum_as<std::uint8_t>(ElementType::Byte, 255, 2), 1);
  EXPECT_EQ(sum_as<std::int32_t>(ElementType::Int32, -7, 2), -5);
  EXPECT_EQ(sum_as<std::int64_t>(ElementType::Int64, 0xffff'ffff, 1), 0x1'0000'0000);
  EXPECT_EQ(sum_as(ElementType::Fp16, to_fp16(1.5F), to_fp16(2.25F)), to_fp16(3.75F));
  EXPECT_EQ(sum_as(ElementType::Bf16, to_bf16(1.5F), to_bf16(2.25F)), to_bf16(3.75F));
  EXPECT_EQ(sum_as(ElementType::Fp32, 1.5F, 2.25F), 3.75F);
  EXPECT_EQ(sum_as(ElementType::Fp64, 0x1p24, 1.0), 16'777'217.0);
}

}  // namespace
}  // namespace shardsim
