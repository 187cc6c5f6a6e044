#pragma once

#include <gtest/gtest.h>

#include <memory>
#include <string>

#include "shardsim/backend/backend.h"
#include "shardsim/device/gpu.h"
#include "shardsim/embedding/parts.h"

namespace shardsim {

/// A test that runs under the emulator, and again on a GPU, where it is skipped if there is none.
class GpuTest : public testing::TestWithParam<sim::ComputeDevice> {
 protected:
  void SetUp() override {
    try {
      sim::require_device(GetParam());
    } catch (const EnvironmentError& error) {
      GTEST_SKIP() << error.what();
    }
    open_anew();
  }

  /// A fault that a kernel has reported ends all work on its GPU.
  void open_anew() { device_ = make_gpu_device(sim::open_gpu(GetParam(), 0)); }

  /// Its streams have threads, so what work throws comes out of `synchronize`.
  [[nodiscard]] Device& device() const { return *device_; }
  [[nodiscard]] static Parts parts() { return sim::parts_of(GetParam()); }

 private:
  std::unique_ptr<Device> device_;
};

inline std::string gpu_instance_name(const testing::TestParamInfo<sim::ComputeDevice>& info) {
  return info.param == sim::ComputeDevice::Cuda ? "cuda" : "cuda_emu";
}

}  // namespace shardsim

#define SHARDSIM_ON_GPUS(Suite)                                                     \
  INSTANTIATE_TEST_SUITE_P(, Suite,                                                 \
                           testing::Values(::shardsim::sim::ComputeDevice::CudaEmu, \
                                           ::shardsim::sim::ComputeDevice::Cuda),   \
                           ::shardsim::gpu_instance_name)
