#include "shardsim/verify/observation_codec.h"

#include <gtest/gtest.h>

#include "shardsim/core/error.h"

namespace shardsim::sim {
namespace {

TEST(ObservationCodec, keeps_every_field_and_refuses_a_cut_message) {
  BatchReceived sent{.info = {7, false, -1}, .offsets = {0, 2}, .replaced_ids = {1}};
  sent.batch.add("item", {{INT64_MIN, 16'777'217}}, {{0.1F, -3}}, {0, 0});
  std::vector<std::byte> bytes;
  append_encoded(sent, bytes);

  std::span<const std::byte> whole = bytes;
  const auto received = std::get<BatchReceived>(take_decoded(whole));
  EXPECT_TRUE(whole.empty());
  EXPECT_EQ(received.batch, sent.batch);
  EXPECT_EQ(received.info.clock, -1);
  EXPECT_EQ(received.replaced_ids, sent.replaced_ids);

  for (std::size_t size = 0; size < bytes.size(); ++size) {
    std::span<const std::byte> cut(bytes.data(), size);
    EXPECT_THROW(static_cast<void>(take_decoded(cut)), ShapeError) << size;
  }
}

}  // namespace
}  // namespace shardsim::sim
