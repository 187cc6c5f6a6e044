// Matrix products are cuBLAS's, in fp32. The dot interaction is a batch of small products, one for
// each sample.

#include "shardsim/train/dense_math.h"

#include <cmath>

#include "shardsim/embedding/cuda/shard_kernels.cuh"
#include "shardsim/kernels/cuda/block_sum.cuh"
#include "shardsim/kernels/cuda/lasting_array.cuh"
#include "shardsim/train/cuda/gemm.cuh"

namespace shardsim::SHARDSIM_GPU {
namespace {

using dense::Matrix;

constexpr int kLossThreads = 256;

/// Rows that are `stride` apart.
struct Rows {
  Span<float> values;
  std::int64_t count;
  std::int64_t columns;
  std::int64_t stride;

  /// Where the i-th value is, counting row by row.
  __device__ __forceinline__ std::int64_t place_of(std::int64_t i) const {
    return stride == columns ? i : i / columns * stride + i % columns;
  }
};

enum class Elementwise : std::uint8_t { Add, Multiply, AddMultiplied, Relu, ReluBackward };

template <Elementwise kOperation>
__global__ void combine(Span<const float> left, Span<const float> right, Span<float> result) {
  for (const std::int64_t i : thread_items(result.size())) {
    const float x = left.load(i);
    if constexpr (kOperation == Elementwise::Add) {
      result.store(i, result.load(i) + x);
    } else if constexpr (kOperation == Elementwise::Multiply) {
      result.store(i, x * right.load(i));
    } else if constexpr (kOperation == Elementwise::AddMultiplied) {
      result.store(i, result.load(i) + x * right.load(i));
    } else if constexpr (kOperation == Elementwise::Relu) {
      result.store(i, x < 0 ? 0 : x);
    } else {
      result.store(i, x > 0 ? right.load(i) : 0);
    }
  }
}

__global__ void add_widened(Span<const float> terms, Span<double> sums) {
  for (const std::int64_t i : thread_items(sums.size()))
    sums.store(i, sums.load(i) + terms.load(i));
}

__global__ void fill_with_ones(Span<float> values) {
  for (const std::int64_t i : thread_items(values.size())) values.store(i, 1);
}

__global__ void copy_scaled(Rows from, Rows to, float factor) {
  for (const std::int64_t i : thread_items(to.count * to.columns)) {
    to.values.store(to.place_of(i), from.values.load(from.place_of(i)) * factor);
  }
}

/// A cell of one sample's square of `size` × `size` dot products.
struct SquareCell {
  std::int64_t sample;
  std::int64_t row;
  std::int64_t column;
  std::int64_t pair;  ///< Its place, or its mirror image's, in the upper triangle.

  __device__ __forceinline__ SquareCell(std::int64_t i, std::int64_t size)
      : sample(i / (size * size)), row(i / size - sample * size), column(i % size) {
    const std::int64_t low = row < column ? row : column;
    const std::int64_t high = row + column - low;
    pair = low * (2 * size - low - 1) / 2 + high - low - 1;
  }
};

__global__ void take_triangles(Span<const float> squares, std::int64_t size, Rows triangles) {
  for (const std::int64_t i : thread_items(squares.size())) {
    const SquareCell cell(i, size);
    if (cell.row >= cell.column) continue;
    triangles.values.store(cell.sample * triangles.stride + cell.pair, squares.load(i));
  }
}

__global__ void mirror_triangles(Rows triangles, std::int64_t size, Span<float> squares) {
  for (const std::int64_t i : thread_items(squares.size())) {
    const SquareCell cell(i, size);
    squares.store(i, cell.row == cell.column
                         ? 0
                         : triangles.values.load(cell.sample * triangles.stride + cell.pair));
  }
}

// One block, so that the order of the sum is fixed.
__global__ void __launch_bounds__(kLossThreads)
    sum_losses(Span<const float> logits, Span<const float> labels, Span<double> totals) {
  double sum = 0;
  for (const std::int64_t i : thread_items(logits.size())) {
    const double logit = logits.load(i);
    sum +=
        (logit < 0 ? 0 : logit) - logit * labels.load(i) + std::log1p(std::exp(-std::fabs(logit)));
  }
  sum = block_sum(sum);
  if (threadIdx.x != 0) return;
  totals.store(0, sum);
  totals.store(1, static_cast<double>(logits.size()));
}

__global__ void loss_gradients(Span<const float> logits, Span<const float> labels,
                               Span<const double> totals, Span<float> gradients) {
  for (const std::int64_t i : thread_items(logits.size())) {
    const double probability = 1 / (1 + std::exp(-static_cast<double>(logits.load(i))));
    gradients.store(i, static_cast<float>((probability - labels.load(i)) / totals.load(1)));
  }
}

__global__ void update_parameters(Span<const double> gradients, float rate, Span<float> squares,
                                  Span<float> values) {
  for (const std::int64_t i : thread_items(values.size())) {
    auto change = static_cast<float>(gradients.load(i));
    if (!squares.empty()) {
      const float square = squares.load(i) + change * change;
      squares.store(i, square);
      change /= std::sqrt(square) + dense::kAdagradEps;
    }
    values.store(i, values.load(i) - rate * change);
  }
}

template <typename T>
Span<T> as_span(std::span<T> values) {
  return {values.data(), count_of(values)};
}

Span<float> as_span(Matrix matrix) {
  SHARDSIM_ASSERT(matrix.stride == matrix.columns);
  return {matrix.values, matrix.size()};
}

Rows as_rows(Matrix matrix) {
  const std::int64_t extent =
      matrix.rows == 0 ? 0 : (matrix.rows - 1) * matrix.stride + matrix.columns;
  return {{matrix.values, extent}, matrix.rows, matrix.columns, matrix.stride};
}

// Row-major matrices, or their transposes, end to end.
struct Matrices {
  Span<const float> values;
  std::int64_t rows;
  std::int64_t columns;
  bool is_transposed;

  [[nodiscard]] Matrices transposed() const { return {values, columns, rows, !is_transposed}; }
  // Read by columns, the same memory is the transpose.
  [[nodiscard]] GemmOperand as_transposed_operand() const {
    return {values, is_transposed ? rows : columns, rows * columns, is_transposed};
  }
};

Matrices as_matrices(MatrixView matrix) {
  return {{matrix.values, matrix.rows * matrix.columns},
          matrix.rows,
          matrix.columns,
          matrix.is_transposed};
}

class GpuMath final : public dense::Math {
 public:
  void enqueue(Stream& stream, Work work) override {
    std::shared_ptr<Gpu> memory = work.writes.front().allocation->gpu();
    std::function<void()> run = std::exchange(work.run, nullptr);
    SHARDSIM_GPU::enqueue(stream, std::move(work), [this, memory, run](Launcher& gpu) {
      memory_ = memory;
      gpu_ = &gpu;
      run();
      gpu_ = nullptr;
    });
  }

  void begin_step() override { used_count_ = 0; }

  Matrix matrix(std::int64_t rows, std::int64_t columns) override {
    if (used_count_ == matrices_.size()) matrices_.emplace_back();
    return {matrices_[used_count_++].at_least(*gpu_, memory_, rows * columns).data(), rows,
            columns};
  }

  void clear(Matrix matrix) override { gpu_->fill_bytes(as_span(matrix), 0); }
  void clear(std::span<double> sums) override { gpu_->fill_bytes(as_span(sums), 0); }

  void copy(Matrix from, Matrix to, float factor) override {
    gpu_->launch("copy_scaled", copy_scaled, gpu_->grid_for(to.size()), as_rows(from), as_rows(to),
                 factor);
  }

  void add(Matrix terms, Matrix sums) override { apply<Elementwise::Add>(terms, terms, sums); }
  void multiply(Matrix left, Matrix right, Matrix products) override {
    apply<Elementwise::Multiply>(left, right, products);
  }
  void add_multiplied(Matrix left, Matrix right, Matrix sums) override {
    apply<Elementwise::AddMultiplied>(left, right, sums);
  }
  void relu(Matrix values) override { apply<Elementwise::Relu>(values, values, values); }
  void relu_backward(Matrix output, Matrix gradient) override {
    apply<Elementwise::ReluBackward>(output, gradient, gradient);
  }

  void add_product(MatrixView left, MatrixView right, Matrix sums) override {
    add_products(as_matrices(left), as_matrices(right), as_span(sums));
  }

  void add_product(MatrixView left, MatrixView right, std::span<double> sums) override {
    const Span<float> terms = zeros(count_of(sums));
    add_products(as_matrices(left), as_matrices(right), terms);
    gpu_->launch("add_widened", add_widened, gpu_->grid_for(terms.size()), terms, as_span(sums));
  }

  void add_rows(Matrix terms, std::span<double> sums) override {
    const Span<float> ones = gpu_->scratch<float>(terms.rows);
    gpu_->launch("fill_with_ones", fill_with_ones, gpu_->grid_for(ones.size()), ones);
    add_product({ones.data(), 1, terms.rows}, terms.view(), sums);
  }

  void dot_products(Matrix input, std::int64_t width, Matrix products) override {
    const std::int64_t count = input.columns / width;
    const Matrices vectors{as_span(input), count, width, false};
    const Span<float> squares = zeros(input.rows * count * count);
    add_products(vectors, vectors.transposed(), squares, input.rows);
    gpu_->launch("take_triangles", take_triangles, gpu_->grid_for(squares.size()), squares, count,
                 as_rows(products));
  }

  void dot_products_backward(Matrix input, std::int64_t width, Matrix gradient,
                             Matrix sums) override {
    const std::int64_t count = input.columns / width;
    const Span<float> squares = gpu_->scratch<float>(input.rows * count * count);
    gpu_->launch("mirror_triangles", mirror_triangles, gpu_->grid_for(squares.size()),
                 as_rows(gradient), count, squares);
    add_products({squares, count, count, false}, {as_span(input), count, width, false},
                 as_span(sums), input.rows);
  }

  void loss(Matrix logits, const float* labels, double* totals) override {
    gpu_->launch("sum_losses", sum_losses, gpu_->blocks_for(1, kLossThreads), as_span(logits),
                 {labels, logits.rows}, {totals, 2});
  }

  void loss_backward(Matrix logits, const float* labels, const double* totals,
                     Matrix gradient) override {
    gpu_->launch("loss_gradients", loss_gradients, gpu_->grid_for(logits.rows), as_span(logits),
                 {labels, logits.rows}, {totals, 2}, as_span(gradient));
  }

  void update(std::span<const double> gradients, float rate, std::span<float> squares,
              std::span<float> values) override {
    gpu_->launch("update_parameters", update_parameters, gpu_->grid_for(count_of(values)),
                 as_span(gradients), rate, as_span(squares), as_span(values));
  }

 private:
  Span<float> zeros(std::int64_t size) {
    const Span<float> values = gpu_->scratch<float>(size);
    gpu_->fill_bytes(values, 0);
    return values;
  }

  template <Elementwise kOperation>
  void apply(Matrix left, Matrix right, Matrix result) {
    gpu_->launch("combine", combine<kOperation>, gpu_->grid_for(result.size()), as_span(left),
                 as_span(right), as_span(result));
  }

  // cuBLAS is column-major, so it is asked for sumsᵀ += rightᵀ × leftᵀ.
  void add_products(const Matrices& left, const Matrices& right, Span<float> sums,
                    std::int64_t batch_count = 1) {
    require_size("inner size of a matrix product", right.rows, left.columns);
    require_size("matrix product", sums.size(), batch_count * left.rows * right.columns);
    if (sums.empty() || left.columns == 0) return;
    gemm_.add(gpu_->queue(), {right.columns, left.rows, left.columns, right.as_transposed_operand(),
                              left.as_transposed_operand(), sums, batch_count});
  }

  Launcher* gpu_ = nullptr;  ///< While work runs.
  std::shared_ptr<Gpu> memory_;
  Gemm gemm_;
  std::vector<LastingArray<float>> matrices_;
  std::size_t used_count_ = 0;
};

}  // namespace

std::shared_ptr<dense::Math> make_dense_math() { return std::make_shared<GpuMath>(); }

}  // namespace shardsim::SHARDSIM_GPU
