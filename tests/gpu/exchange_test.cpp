// The GPU's exchange kernel, against values worked out here and against the CPU's bits.

#include <gmock/gmock.h>

#include <cmath>
#include <limits>
#include <numeric>

#include "shardsim/embedding/parts.h"
#include "shardsim/kernels/move_waves.h"
#include "tests/gpu/gpu_test.h"
#include "tests/kernels/lookup_fixture.h"
#include "tests/kernels/random_batch.h"

namespace shardsim {
namespace {

constexpr std::int64_t kMovedSize = 4000;

std::vector<float> values_to_move(Random random) {
  std::vector<float> values(kMovedSize);
  for (std::int64_t i = 0; i < kMovedSize; ++i) values[i] = signed_unit(random.at(i));
  return values;
}

/// Strides of every kind: tight, shared with other moves, negative, and for a source overlapping.
/// Sources lie in the first half of a tensor, and targets in the second.
VectorPlaces random_places(Stream& stream, Random random, std::int64_t count, std::int64_t width,
                           bool is_target) {
  const std::int64_t strides[] = {width, 48, 48, 48, width + 1, -width, 1, 0};
  VectorPlaces places{.offset = random.at(0).below(48) + (is_target ? kMovedSize / 2 : 0),
                      .stride = strides[random.at(1).below(is_target ? 6 : 8)]};
  if (places.stride < 0) places.offset += count * width;
  if (random.at(3).below(2) == 0) return places;
  std::vector<std::int64_t> index(count);
  for (std::int64_t i = 0; i < count; ++i) index[i] = random.at(4).at(i).below(count);
  places.index = upload(stream, index, "index");
  return places;
}

std::vector<float> after_random_moves(Stream& stream, const ExchangeKernel& kernel, Random random) {
  const bool in_place = random.at(0).below(3) == 0;
  const Tensor<float> to = upload(stream, values_to_move(random.at(1)), "to");
  const Tensor<float> from = in_place ? to : upload(stream, values_to_move(random.at(2)), "from");
  std::vector<VectorMove> moves;
  for (std::int64_t i = 0; i < 8; ++i) {
    const Random own = random.at(3).at(i);
    const std::int64_t count = own.at(0).below(39);
    const std::int64_t width = own.at(1).below(25);
    moves.push_back({count, width, random_places(stream, own.at(3), count, width, false),
                     random_places(stream, own.at(4), count, width, true), own.at(5).below(2) == 0,
                     own.at(2).below(2) == 0 ? 0.7F : 0.0F});
  }
  kernel.move_vectors(stream, from, to, moves);
  return download(stream, to);
}

class GpuExchange : public GpuTest {
 protected:
  Stream& stream() {
    if (!stream_) stream_ = device().create_stream("test");
    return *stream_;
  }
  const ExchangeKernel& kernel() {
    if (!kernel_) kernel_ = parts().exchange_kernel;
    return *kernel_;
  }
  template <typename T>
  Tensor<T> tensor(const std::vector<T>& values) {
    return upload(stream(), values, "operand");
  }
  /// A stream runs nothing after an error, so each gets its own.
  void expect_refusal(const std::function<void()>& call) {
    const auto attempt = [&] {
      call();
      stream().synchronize();
    };
    EXPECT_THROW(attempt(), ShapeError);
    stream_.reset();
  }

 private:
  std::shared_ptr<const ExchangeKernel> kernel_;
  std::unique_ptr<Stream> stream_;
};

TEST_P(GpuExchange, fills_a_slice_and_nothing_around_it) {
  for (const Range slice : {Range{0, 0}, Range{0, 8}, Range{1, 4}, Range{3, 1030}}) {
    const Tensor<float> values = tensor(std::vector<float>(1031, 1));
    kernel().fill(stream(), values.slice(slice), 5);
    const std::vector<float> filled = download(stream(), values);
    for (std::int64_t i = 0; i < 1031; ++i) ASSERT_EQ(filled[i], slice.contains(i) ? 5 : 1) << i;
  }
}

TEST_P(GpuExchange, adds_to_a_repeated_target_in_order_and_copies_the_last) {
  for (const bool add : {true, false}) {
    const Tensor<float> sums = tensor<float>({10, 1});
    kernel().move_vectors(
        stream(), tensor<float>({1e8, -9, -1e8, 2}), sums,
        {{4, 1, {0, 1}, {0, 1, tensor<std::int64_t>({1, 0, 1, 1})}, add, /*clamp=*/0x1p25F}});
    EXPECT_THAT(download(stream(), sums), testing::ElementsAre(add ? 1 : -9, 2));
  }
}

TEST_P(GpuExchange, moves_as_if_one_after_another_however_the_moves_overlap) {
  const auto cpu = make_cpu_device()->create_stream("cpu");
  for (std::uint64_t seed = 0; seed < 150; ++seed) {
    ASSERT_EQ(float_bits(after_random_moves(stream(), kernel(), Random(seed))),
              float_bits(after_random_moves(*cpu, *make_cpu_exchange_kernel(), Random(seed))))
        << "seed " << seed;
  }
}

TEST_P(GpuExchange, divides_by_the_clamped_length_of_each_vectors_bag) {
  const Tensor<float> vectors = tensor(std::vector<float>(9, 12));
  const Tensor<std::int32_t> lengths = tensor<std::int32_t>({3, 0, 100});
  kernel().divide_by_lengths(stream(), vectors,
                             {{3, 2, 0, 3, lengths, {}, 4},
                              {2, 2, 1, 3, lengths, tensor<std::int64_t>({2, 0}), 2},
                              {.count = 0}});
  EXPECT_THAT(download(stream(), vectors), testing::ElementsAre(4, 2, 6, 12, 6, 6, 3, 3, 12));
}

TEST_P(GpuExchange, refuses_a_vector_or_a_bag_outside_its_tensor) {
  const auto move = [&](const std::function<VectorMove()>& make) {
    expect_refusal([&] {
      kernel().move_vectors(stream(), tensor<float>({1, 2, 3}), tensor<float>({0, 0, 0}),
                            {{1, 1, {0, 1, tensor<std::int64_t>({0})}}, make()});
    });
  };
  move([&] { return VectorMove{2, 2, {0, 2}, {0, 0}}; });
  move([&] { return VectorMove{2, 1, {0, 1}, {0, -1}}; });
  move([&] { return VectorMove{2, 2, {0, 1, tensor<std::int64_t>({0, 2})}}; });
  move([&] { return VectorMove{1, 1, {}, {0, 1, tensor<std::int64_t>({-1})}}; });
  move([&] { return VectorMove{1, 1, {}, {0, 4, tensor<std::int64_t>({1L << 62})}}; });
  move([&] { return VectorMove{2, 1, {}, {0, 1, tensor<std::int64_t>({0})}}; });
  for (const std::vector<std::int64_t>& bags : {std::vector<std::int64_t>{}, {0, 1}}) {
    expect_refusal([&] {
      kernel().divide_by_lengths(stream(), tensor<float>({1, 2}),
                                 {{2, 1, 0, 1, tensor<std::int32_t>({1}), tensor(bags)}});
    });
  }
  expect_refusal([&] { kernel().narrow(stream(), {}, tensor<float>({1}), {}); });
}

TEST_P(GpuExchange, narrows_to_the_nearest_finite_value_after_scaling) {
  const float infinity = std::numeric_limits<float>::infinity();
  const Tensor<float> values =
      tensor<float>({0, 0.5F, -infinity, 0.5F + 0x3p-12F, 0x1p-25F, -0.0F});
  const Tensor<std::uint16_t> halves(stream(), 5, "halves");
  kernel().narrow(stream(), {Precision::Fp16, 2}, values.slice({1, 6}), halves);
  EXPECT_THAT(download(stream(), halves), testing::ElementsAre(0x3C00, 0xFBFF, 0x3C02, 1, 0x8000));
  kernel().narrow(stream(), {Precision::Bf16, 2}, values.slice({0, 5}), halves);
  EXPECT_THAT(download(stream(), halves), testing::ElementsAre(0, 0x3F80, 0xFF7F, 0x3F80, 0x3380));
}

TEST_P(GpuExchange, widens_every_pattern_as_the_cpu_does) {
  std::vector<std::uint16_t> patterns(1 << 16);
  std::iota(patterns.begin(), patterns.end(), std::uint16_t{0});
  const auto widened = [&](Stream& on, const ExchangeKernel& exchange, Precision precision) {
    const Tensor<float> wide(on, count_of(patterns), "wide");
    exchange.widen(on, {precision, 3}, upload(on, patterns, "patterns"), wide);
    std::vector<float> values = download(on, wide);
    // A GPU has one NaN of its own.
    std::ranges::replace_if(
        values, [](float value) { return std::isnan(value); }, NAN);
    return float_bits(values);
  };
  const auto cpu = make_cpu_device()->create_stream("cpu");
  for (const Precision precision : {Precision::Fp16, Precision::Bf16}) {
    EXPECT_EQ(widened(stream(), kernel(), precision),
              widened(*cpu, *make_cpu_exchange_kernel(), precision));
  }
}

SHARDSIM_ON_GPUS(GpuExchange);

TEST(MoveWaves, the_answers_of_row_wise_tables_take_a_wave_for_each_rank) {
  const auto stream = make_cpu_device()->create_stream("cpu");
  const Tensor<float> answers(*stream, 1200, "answers");
  const Tensor<float> outputs(*stream, 400, "outputs");
  const Tensor<std::int64_t> bags(*stream, 10, "bags");
  std::vector<VectorMove> moves;
  for (std::int64_t table = 0; table < 5; ++table) {
    for (std::int64_t rank = 0; rank < 3; ++rank) {
      moves.push_back({10, 8, {80 * count_of(moves), 8}, {8 * table, 40, bags}, true});
    }
  }
  const auto waves = waves_of(answers, outputs, moves);
  ASSERT_EQ(waves.size(), 3);
  for (std::int64_t rank = 0; rank < 3; ++rank) {
    ASSERT_EQ(waves[rank].size(), 5);
    for (const std::int64_t move : waves[rank]) EXPECT_EQ(move % 3, rank);
  }
}

TEST(MoveWaves, an_index_may_reach_any_row_and_a_stride_only_its_own) {
  const auto stream = make_cpu_device()->create_stream("cpu");
  const Tensor<float> from(*stream, 8, "from");
  const Tensor<float> to(*stream, 40, "to");
  const VectorMove last_rows{2, 4, {0, 4}, {32, 4}};
  const VectorMove first_rows{2, 4, {0, 4}, {0, 4}};
  const VectorMove indexed{2, 4, {0, 4}, {0, 4, Tensor<std::int64_t>(*stream, 2, "rows")}};
  EXPECT_EQ(waves_of(from, to, {last_rows, first_rows}).size(), 1);
  EXPECT_EQ(waves_of(from, to, {last_rows, indexed}).size(), 2);
}

}  // namespace
}  // namespace shardsim
