#include "shardsim/train/blas.h"

#include <cblas.h>
#include <dlfcn.h>

#include <algorithm>
#include <cstdlib>
#include <limits>
#include <optional>
#include <string>
#include <vector>

#include "shardsim/core/error.h"
#include "shardsim/core/index.h"

namespace shardsim {
namespace {

using Dgemm = decltype(&cblas_dgemm);

// OpenBLAS starts its threads as it loads, and only the environment can tell it not to.
void* open_without_threads() {
  constexpr const char* kVariable = "OPENBLAS_NUM_THREADS";
  std::optional<std::string> before;
  if (const char* value = std::getenv(kVariable)) before = value;
  ::setenv(kVariable, "1", 1);
  void* library = nullptr;
#ifdef SHARDSIM_OPENBLAS_PATH
  library = ::dlopen(SHARDSIM_OPENBLAS_PATH, RTLD_NOW);
#endif
  if (library == nullptr) library = ::dlopen("libopenblas.so.0", RTLD_NOW);
  if (before) {
    ::setenv(kVariable, before->c_str(), 1);
  } else {
    ::unsetenv(kVariable);
  }
  return library;
}

Dgemm find_dgemm() {
  void* library = open_without_threads();
  void* symbol = library == nullptr ? nullptr : ::dlsym(library, "cblas_dgemm");
  if (symbol == nullptr) {
    const char* reason = ::dlerror();
    throw EnvironmentError(std::string("dense layers need OpenBLAS: ") +
                           (reason == nullptr ? "it cannot be loaded" : reason) +
                           "\n  Install it (libopenblas0 on Debian and Ubuntu).");
  }
  // The program may have loaded it earlier, with threads.
  if (void* set_threads = ::dlsym(library, "openblas_set_num_threads")) {
    reinterpret_cast<void (*)(int)>(set_threads)(1);
  }
  return reinterpret_cast<Dgemm>(symbol);
}

Dgemm loaded_dgemm() {
  static const Dgemm function = find_dgemm();
  return function;
}

int blas_size(std::int64_t size) {
  SHARDSIM_ASSERT(size <= std::numeric_limits<int>::max());
  return static_cast<int>(size);
}

CBLAS_TRANSPOSE transpose_of(MatrixView matrix) {
  return matrix.is_transposed ? CblasTrans : CblasNoTrans;
}

int stride_of(MatrixView matrix) {
  return blas_size(matrix.is_transposed ? matrix.rows : matrix.columns);
}

}  // namespace

void load_blas() { loaded_dgemm(); }

void add_product(MatrixView left, MatrixView right, std::span<double> sums) {
  require_size("inner size of a matrix product", right.rows, left.columns);
  require_size("matrix product", count_of(sums), left.rows * right.columns);
  if (sums.empty() || left.columns == 0) return;
  // Kept between calls, since the dot products make one for each sample.
  thread_local std::vector<double> wide_left;
  thread_local std::vector<double> wide_right;
  wide_left.assign(left.values, left.values + left.rows * left.columns);
  wide_right.assign(right.values, right.values + right.rows * right.columns);
  loaded_dgemm()(CblasRowMajor, transpose_of(left), transpose_of(right), blas_size(left.rows),
                 blas_size(right.columns), blas_size(left.columns), 1, wide_left.data(),
                 stride_of(left), wide_right.data(), stride_of(right), 1, sums.data(),
                 blas_size(right.columns));
}

void add_product(MatrixView left, MatrixView right, std::span<float> sums) {
  thread_local std::vector<double> wide_sums;
  wide_sums.assign(sums.begin(), sums.end());
  add_product(left, right, wide_sums);
  std::ranges::transform(wide_sums, sums.begin(),
                         [](double sum) { return static_cast<float>(sum); });
}

}  // namespace shardsim
