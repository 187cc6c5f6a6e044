#pragma once

#include <gtest/gtest.h>
#include <hwy/targets.h>

#include <bit>
#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "shardsim/core/names.h"
#include "shardsim/device/cpu_device.h"
#include "shardsim/kernels/lookup_kernel.h"

namespace shardsim {

/// For comparisons that tell 0 from -0.
inline std::vector<std::uint32_t> float_bits(const std::vector<float>& values) {
  std::vector<std::uint32_t> bits;
  bits.reserve(values.size());
  for (const float value : values) bits.push_back(std::bit_cast<std::uint32_t>(value));
  return bits;
}

class LookupFixture : public testing::Test {
 protected:
  using KernelBody = std::function<void(const LookupKernel&)>;

  static TableConfig table_of(std::int64_t row_count, std::int64_t width,
                              OptimizerType optimizer = OptimizerType::Sgd) {
    return {.name = "item",
            .num_embeddings = row_count,
            .embedding_dim = width,
            .weight_init_min = -1.0F,
            .weight_init_max = 1.0F,
            .optimizer = {.type = optimizer}};
  }

  /// Runs `body` with the fused kernel on each SIMD target that this machine has.
  static void for_each_target(const KernelBody& body) {
    for (const std::int64_t target : hwy::SupportedAndGeneratedTargets()) {
      hwy::SetSupportedTargetsForTest(target);
      SCOPED_TRACE(cpu_simd_target());
      body(*make_cpu_fused_kernel());
    }
    hwy::SetSupportedTargetsForTest(0);
  }

  static void for_each_kernel(const KernelBody& body) {
    for_each_target(body);
    SCOPED_TRACE("dense");
    body(*make_cpu_dense_kernel());
  }

  std::shared_ptr<RowStore> whole_store(const TableConfig& table) {
    return std::make_shared<RowStore>(*stream, config, table, Range{0, table.num_embeddings},
                                      Range{0, table.embedding_dim});
  }

  Tensor<float> floats(const std::vector<float>& values) {
    return upload(*stream, values, "test floats");
  }
  Tensor<std::int64_t> integers(const std::vector<std::int64_t>& values) {
    return upload(*stream, values, "test integers");
  }

  /// One run with a vector for each of `rows`.
  LookupBatch sequence_batch(const std::shared_ptr<RowStore>& store,
                             const std::vector<std::int64_t>& rows) {
    return {
        .stores = {store},
        .runs = {{.ids = {0, count_of(rows)}, .pooled = false, .vector_stride = store->width()}},
        .rows = integers(rows)};
  }

  EmbeddingsConfig config;
  std::unique_ptr<Device> device = make_cpu_device();
  std::unique_ptr<Stream> stream = device->create_stream("test");
};

}  // namespace shardsim
