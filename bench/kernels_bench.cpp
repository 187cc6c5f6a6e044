// The fused lookup kernel beside a scalar loop and the dense kernel. Each iteration runs all three
// on the same ids, each with a table of its own, so that a ratio sees one state of the machine.

#include <benchmark/benchmark.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <vector>

#include "shardsim/device/cpu_device.h"
#include "shardsim/device/thread_pool.h"
#include "shardsim/kernels/lookup_kernel.h"

#if defined(__clang__)
#define SCALAR_FUNCTION
#define SCALAR_LOOP _Pragma("clang loop vectorize(disable)")
#else
#define SCALAR_FUNCTION __attribute__((optimize("no-tree-vectorize", "fp-contract=off")))
#define SCALAR_LOOP
#endif

namespace shardsim {
namespace {

constexpr std::int64_t kBagCount = 2048;
// With dyadic weights and whole gradients, this rate keeps every sum exact in any order.
constexpr OptimizerConfig kSgd{.learning_rate = 0.0625F};

struct Shape {
  std::int64_t row_count;
  std::int64_t width;
  std::int64_t bag_length;
};

SCALAR_FUNCTION void scalar_forward(Shape shape, const float* table, const std::int64_t* rows,
                                    float* output) {
  for (std::int64_t bag = 0; bag < kBagCount; ++bag) {
    float* sum = output + bag * shape.width;
    std::fill_n(sum, shape.width, 0.0F);
    for (std::int64_t i = 0; i < shape.bag_length; ++i) {
      const float* row = table + rows[bag * shape.bag_length + i] * shape.width;
      SCALAR_LOOP
      for (std::int64_t c = 0; c < shape.width; ++c) sum[c] += row[c];
    }
  }
}

// A step for each id with no sort, which only SGD allows. It is the least work a loop can do.
SCALAR_FUNCTION void scalar_sgd(Shape shape, float* table, const std::int64_t* rows,
                                const float* gradients) {
  for (std::int64_t bag = 0; bag < kBagCount; ++bag) {
    const float* gradient = gradients + bag * shape.width;
    for (std::int64_t i = 0; i < shape.bag_length; ++i) {
      float* row = table + rows[bag * shape.bag_length + i] * shape.width;
      SCALAR_LOOP
      for (std::int64_t c = 0; c < shape.width; ++c) row[c] -= kSgd.learning_rate * gradient[c];
    }
  }
}

/// A table, and the kernel that works on it; without one, the scalar loops do.
class Contender {
 public:
  Contender(Stream& stream, Shape shape, std::shared_ptr<const LookupKernel> kernel)
      : stream_(stream),
        shape_(shape),
        kernel_(std::move(kernel)),
        output_(stream, kBagCount * shape.width, "output") {
    const TableConfig table{.name = "table",
                            .num_embeddings = shape.row_count,
                            .embedding_dim = shape.width,
                            .storage = RowStorage::Flat};
    std::vector<std::int64_t> offsets(kBagCount + 1);
    for (std::int64_t bag = 0; bag <= kBagCount; ++bag) offsets[bag] = bag * shape.bag_length;
    batch_ = {.stores = {std::make_shared<RowStore>(
                  stream, EmbeddingsConfig{.dyadic_weights = true}, table,
                  Range{0, shape.row_count}, Range{0, shape.width})},
              .runs = {{.bags = {0, kBagCount},
                        .ids = {0, offsets.back()},
                        .vector_stride = shape.width}},
              .offsets = upload(stream, offsets, "offsets")};
  }

  /// Trains too if there are gradients. Returns the seconds taken.
  double step(const Tensor<std::int64_t>& rows, const Tensor<float>& gradients) {
    batch_.rows = rows;
    const auto start = std::chrono::steady_clock::now();
    if (kernel_) {
      kernel_->forward(stream_, batch_, output_);
      if (!gradients.empty()) kernel_->backward_update(stream_, batch_, gradients, {{kSgd}});
    } else {
      scalar_forward(shape_, table().data(), rows.span().data(), output_.span().data());
      if (!gradients.empty()) {
        scalar_sgd(shape_, table().data(), rows.span().data(), gradients.span().data());
      }
    }
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  }

  /// Over the last output and the whole table.
  [[nodiscard]] std::int64_t mismatches_with(const Contender& other) const {
    return mismatches(output_.span(), other.output_.span()) + mismatches(table(), other.table());
  }

 private:
  static std::int64_t mismatches(std::span<const float> a, std::span<const float> b) {
    std::int64_t count = 0;
    for (std::size_t i = 0; i < a.size(); ++i) count += a[i] == b[i] ? 0 : 1;
    return count;
  }

  [[nodiscard]] std::span<float> table() const {
    const RowAccessor& store = batch_.stores[0]->accessor();
    return {store.weights_at<float>(0), store.weights_at<float>(store.row_count)};
  }

  Stream& stream_;
  Shape shape_;
  std::shared_ptr<const LookupKernel> kernel_;
  Tensor<float> output_;
  LookupBatch batch_;
};

double median(std::vector<double> values) {
  std::sort(values.begin(), values.end());
  return values[values.size() / 2];
}

void compare(benchmark::State& state, bool train) {
  const Shape shape{state.range(0), state.range(1), state.range(2)};
  set_cpu_thread_count(1);
  const auto device = make_cpu_device(CpuStreams::Inline);
  const auto stream = device->create_stream("bench");
  std::array contenders{Contender(*stream, shape, make_cpu_fused_kernel()),
                        Contender(*stream, shape, nullptr),
                        Contender(*stream, shape, make_cpu_dense_kernel())};
  std::vector<float> values(train ? kBagCount * shape.width : 0);
  for (std::size_t i = 0; i < values.size(); ++i) {
    values[i] = static_cast<float>(Random(0).at(i).below(9) - 4);
  }
  const Tensor<float> gradients = upload(*stream, values, "gradients");
  const Tensor<std::int64_t> rows(*stream, kBagCount * shape.bag_length, "rows");

  std::vector<double> versus_scalar;
  std::vector<double> versus_dense;
  std::uint64_t draw = 0;
  while (state.KeepRunning()) {
    // Fresh ids, or a large table's rows would be in cache from the iteration before.
    for (std::int64_t& row : rows.span()) row = Random(++draw).below(shape.row_count);
    std::array<double, 3> seconds{};
    for (std::size_t turn = 0; turn < seconds.size(); ++turn) {
      const std::size_t next = (turn + versus_scalar.size()) % seconds.size();
      seconds[next] = contenders[next].step(rows, gradients);
    }
    state.SetIterationTime(seconds[0]);
    versus_scalar.push_back(seconds[1] / seconds[0]);
    versus_dense.push_back(seconds[2] / seconds[0]);
  }
  state.SetLabel(cpu_simd_target());
  state.counters["vs_scalar"] = median(versus_scalar);
  state.counters["vs_dense"] = median(versus_dense);
  state.counters["mismatches"] = static_cast<double>(contenders[0].mismatches_with(contenders[1]) +
                                                     contenders[0].mismatches_with(contenders[2]));
}

void forward(benchmark::State& state) { compare(state, false); }
void train_step(benchmark::State& state) { compare(state, true); }

void shapes(benchmark::internal::Benchmark* benchmark) {
  benchmark->ArgNames({"rows", "dim", "bag"})
      ->Args({4096, 16, 20})
      ->Args({4096, 64, 20})
      ->Args({1 << 22, 16, 20})
      ->Args({1 << 19, 128, 1})
      ->Args({1 << 19, 128, 20})
      ->Args({1 << 19, 100, 20})
      ->UseManualTime()
      ->Iterations(30)
      ->Unit(benchmark::kMicrosecond);
}

BENCHMARK(forward)->Apply(shapes);
BENCHMARK(train_step)->Apply(shapes);

}  // namespace
}  // namespace shardsim
