#include <cublas_v2.h>
#include <dlfcn.h>

#include <string>

#include "shardsim/train/cuda/gemm.cuh"

namespace shardsim::on_cuda {
namespace {

void* open_cublas() {
  const std::string name = "libcublas.so." + std::to_string(CUBLAS_VER_MAJOR);
  if (void* library = ::dlopen(name.c_str(), RTLD_NOW)) return library;
  const std::string reason = ::dlerror();
  if (void* library = ::dlopen(("/usr/local/cuda/lib64/" + name).c_str(), RTLD_NOW)) return library;
  throw EnvironmentError("dense layers on a GPU need cuBLAS: " + reason +
                         "\n  Install it, or add the folder of " + name + " to LD_LIBRARY_PATH.");
}

struct Cublas {
  void* library = open_cublas();

  template <typename Function>
  Function find(const char* name) const {
    void* symbol = ::dlsym(library, name);
    if (symbol == nullptr) throw EnvironmentError(std::string("this cuBLAS lacks ") + name);
    return reinterpret_cast<Function>(symbol);
  }

#define SHARDSIM_CUBLAS(name) decltype(&::name) name = find<decltype(&::name)>(#name)
  SHARDSIM_CUBLAS(cublasCreate_v2);
  SHARDSIM_CUBLAS(cublasDestroy_v2);
  SHARDSIM_CUBLAS(cublasSetStream_v2);
  SHARDSIM_CUBLAS(cublasGetStatusString);
  SHARDSIM_CUBLAS(cublasSgemm_v2_64);
  SHARDSIM_CUBLAS(cublasSgemmStridedBatched_64);
#undef SHARDSIM_CUBLAS

  void require(cublasStatus_t status, const char* what) const {
    if (status == CUBLAS_STATUS_SUCCESS) return;
    const std::string message = std::string(what) + " failed: " + cublasGetStatusString(status);
    if (status == CUBLAS_STATUS_INVALID_VALUE) throw InvariantError(message);
    throw EnvironmentError(message);
  }
};

const Cublas& loaded_cublas() {
  static const Cublas cublas;
  return cublas;
}

cublasOperation_t operation_of(const GemmOperand& operand) {
  return operand.is_transposed ? CUBLAS_OP_T : CUBLAS_OP_N;
}

}  // namespace

Gemm::Gemm() { loaded_cublas(); }

void Gemm::add(GpuQueue& queue, const GemmCall& call) {
  const Cublas& cublas = loaded_cublas();
  // A handle belongs to the device that is current when it is made, which is so only in here.
  if (!handle_) {
    cublasHandle_t made = nullptr;
    cublas.require(cublas.cublasCreate_v2(&made), "cublasCreate");
    handle_ = std::shared_ptr<cublasContext>(made, cublas.cublasDestroy_v2);
  }
  const auto handle = static_cast<cublasHandle_t>(handle_.get());
  cublas.require(cublas.cublasSetStream_v2(handle, static_cast<cudaStream_t>(queue.native())),
                 "cublasSetStream");
  const float one = 1;
  const GemmOperand& a = call.a;
  const GemmOperand& b = call.b;
  if (call.batch_count == 1) {
    cublas.require(
        cublas.cublasSgemm_v2_64(handle, operation_of(a), operation_of(b), call.m, call.n, call.k,
                                 &one, a.values.data(), a.leading_size, b.values.data(),
                                 b.leading_size, &one, call.c.data(), call.m),
        "cublasSgemm");
    return;
  }
  cublas.require(
      cublas.cublasSgemmStridedBatched_64(
          handle, operation_of(a), operation_of(b), call.m, call.n, call.k, &one, a.values.data(),
          a.leading_size, a.batch_stride, b.values.data(), b.leading_size, b.batch_stride, &one,
          call.c.data(), call.m, call.m * call.n, call.batch_count),
      "cublasSgemmStridedBatched");
}

}  // namespace shardsim::on_cuda
