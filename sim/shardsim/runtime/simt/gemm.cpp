// The host's substitute for cuBLAS. It refuses what cuBLAS refuses, and operands that are too
// short.

// clang-format off
#include "shardsim/runtime/simt/prelude.h"
#include "shardsim/train/cuda/gemm.cuh"
// clang-format on

namespace shardsim::on_emulator {
namespace {

// op(x), which is rows × columns, with its rows end to end.
std::vector<float> rows_of_operand(const GemmOperand& operand, std::int64_t batch,
                                   std::int64_t rows, std::int64_t columns) {
  const std::int64_t stored_rows = operand.is_transposed ? columns : rows;
  const std::int64_t stored_columns = operand.is_transposed ? rows : columns;
  SHARDSIM_ASSERT(operand.leading_size >= stored_rows);
  const std::int64_t first = batch * operand.batch_stride;
  require_within("an operand of a matrix product",
                 {first, first + (stored_columns - 1) * operand.leading_size + stored_rows},
                 operand.values.size());
  const std::int64_t row_step = operand.is_transposed ? operand.leading_size : 1;
  const std::int64_t column_step = operand.is_transposed ? 1 : operand.leading_size;
  std::vector<float> values;
  values.reserve(rows * columns);
  for (std::int64_t row = 0; row < rows; ++row) {
    for (std::int64_t column = 0; column < columns; ++column) {
      values.push_back(
          backend::reach(operand.values.data())[first + row * row_step + column * column_step]);
    }
  }
  return values;
}

void add_matrix_products(const GemmCall& call) {
  GemmOperand a_transposed = call.a;
  a_transposed.is_transposed = !call.a.is_transposed;
  for (std::int64_t batch = 0; batch < call.batch_count; ++batch) {
    const std::vector<float> a_columns = rows_of_operand(a_transposed, batch, call.k, call.m);
    const std::vector<float> b = rows_of_operand(call.b, batch, call.k, call.n);
    for (std::int64_t column = 0; column < call.n; ++column) {
      float* sums = backend::reach(call.c.data()) + (batch * call.n + column) * call.m;
      for (std::int64_t inner = 0; inner < call.k; ++inner) {
        const float factor = b[inner * call.n + column];
        const float* terms = a_columns.data() + inner * call.m;
        for (std::int64_t row = 0; row < call.m; ++row) sums[row] += terms[row] * factor;
      }
    }
  }
}

}  // namespace

Gemm::Gemm() = default;

// NOLINTNEXTLINE(readability-convert-member-functions-to-static): cuBLAS's has a handle.
void Gemm::add(GpuQueue& queue, const GemmCall& call) {
  SHARDSIM_ASSERT(call.m > 0 && call.n > 0 && call.k > 0 && call.batch_count > 0);
  require_size("the result of a matrix product", call.c.size(), call.m * call.n * call.batch_count);
  backend::run_command(queue, [call] { add_matrix_products(call); });
}

}  // namespace shardsim::on_emulator
