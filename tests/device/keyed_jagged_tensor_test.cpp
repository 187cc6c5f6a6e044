#include "shardsim/device/keyed_jagged_tensor.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "shardsim/device/cpu_device.h"
#include "shardsim/device/host_work.h"

namespace shardsim {
namespace {

using testing::ElementsAre;

JaggedBatch two_features() {
  JaggedBatch batch;
  batch.add("a", {{1, 2}, {}, {3}});
  batch.add("b", {{4}, {5}, {6, 7, 8}});
  return batch;
}

TEST(KeyedJaggedTensor, is_laid_out_key_by_key) {
  const auto stream = make_cpu_device()->create_stream("main");
  const KeyedJaggedTensor tensor = KeyedJaggedTensor::on_host(two_features()).to(*stream);
  EXPECT_EQ(tensor.stride(), 3);
  EXPECT_EQ(tensor.values().device().kind, DeviceKind::Cpu);
  EXPECT_THAT(download(*stream, tensor.lengths()), ElementsAre(2, 0, 1, 1, 1, 3));
  EXPECT_THAT(download(*stream, tensor.offsets()), ElementsAre(0, 2, 2, 3, 4, 5, 8));
  EXPECT_EQ(tensor.keys().at(1).bags, (Range{3, 6}));
  EXPECT_EQ(tensor.keys().at(1).ids, (Range{3, 8}));
  EXPECT_FALSE(tensor.find("c"));
}

TEST(KeyedJaggedTensor, keeps_weights_and_inverse_indices) {
  JaggedBatch batch = two_features();
  batch.add("c", {{9}, {10, 11}}, {{0.5F}, {2.0F, 3.0F}}, {0, 1, 0});
  EXPECT_THAT(batch.weights, ElementsAre(1, 1, 1, 1, 1, 1, 1, 1, 0.5F, 2, 3));
  HostAccess host(nullptr);
  EXPECT_EQ(KeyedJaggedTensor::on_host(batch).reader()(host), batch);
}

TEST(JaggedBatch, refuses_weights_of_the_right_number_in_the_wrong_bags) {
  JaggedBatch batch = two_features();
  EXPECT_THROW(batch.add("c", {{9}, {10, 11}}, {{0.5F, 2.0F}, {3.0F}}), InputError);
  EXPECT_EQ(batch, two_features());
}

TEST(KeyedJaggedTensor, refuses_fields_that_disagree) {
  const std::vector<void (*)(JaggedBatch&)> mistakes = {
      [](JaggedBatch& batch) { batch.values.pop_back(); },
      [](JaggedBatch& batch) { batch.lengths = {2, 0, 1, 1, 5, -1}; },
      [](JaggedBatch& batch) { batch.lengths.push_back(0); },
      [](JaggedBatch& batch) { batch.weights = {1}; },
      [](JaggedBatch& batch) { batch.stride = 2; },
      [](JaggedBatch& batch) { batch.stride_per_key = {3}; },
      [](JaggedBatch& batch) { batch.stride_per_key[1] = 4; },
      [](JaggedBatch& batch) { batch.keys[1] = "a"; },
      [](JaggedBatch& batch) { batch.inverse_indices.pop_back(); },
      [](JaggedBatch& batch) {
        batch.inverse_indices[0] = {0, 1, 3};
      }};
  for (std::size_t i = 0; i < mistakes.size(); ++i) {
    JaggedBatch batch = two_features();
    mistakes[i](batch);
    EXPECT_THROW(static_cast<void>(KeyedJaggedTensor::on_host(batch)), InputError) << i;
  }
}

TEST(Tensor, refuses_a_slice_past_its_end) {
  const auto tensor = Tensor<float>::on_host(std::vector<float>{1, 2, 3}, "values");
  EXPECT_THAT(to_vector(tensor.slice({1, 3}).span()), ElementsAre(2, 3));
  EXPECT_THROW(static_cast<void>(tensor.slice({1, 4})), ShapeError);
}

}  // namespace
}  // namespace shardsim
