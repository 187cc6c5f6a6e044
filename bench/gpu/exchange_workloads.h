#pragma once

#include <algorithm>

#include "shardsim/device/gpu.h"
#include "workload.h"

namespace shardsim::gpu_bench {

inline Workload copy_workload(const Site& site) {
  const Tensor<float> from = some_floats(site, 2 * site.sizes.vector_count() * Sizes::kWidth);
  const Tensor<float> to(site.stream, from.size(), "copy");
  const auto call = [=] {
    site.stream.enqueue({.label = "copy",
                         .reads = {from.region()},
                         .writes = {to.region()},
                         .run = [=] { std::ranges::copy(from.span(), to.span().begin()); },
                         .launch =
                             [=](GpuQueue& queue) {
                               queue.copy(to.span().data(), from.span().data(),
                                          from.span().size_bytes());
                             }});
  };
  return {8 * from.size(), call, reader_of(site, to)};
}

/// From table after table to tables side by side, or with `scatter` added to rows that an index
/// names.
inline Workload move_workload(const Site& site, bool scatter) {
  const std::int64_t count = site.sizes.vector_count() / site.sizes.tables;
  const Tensor<float> from = some_floats(site, site.sizes.vector_count() * Sizes::kWidth);
  const Tensor<float> to = some_floats(site, from.size());
  const auto index = upload(site.stream, draws<std::int64_t>(scatter ? count : 0, count), "index");
  std::vector<VectorMove> moves;
  moves.reserve(site.sizes.tables);
  for (std::int64_t table = 0; table < site.sizes.tables; ++table) {
    moves.push_back({.count = count,
                     .width = Sizes::kWidth,
                     .from = {table * count * Sizes::kWidth, Sizes::kWidth},
                     .to = {table * Sizes::kWidth, site.sizes.tables * Sizes::kWidth, index},
                     .add = scatter});
  }
  std::vector<std::int64_t> targets = draws<std::int64_t>(count, count);
  std::ranges::sort(targets);
  const std::int64_t distinct = std::unique(targets.begin(), targets.end()) - targets.begin();
  const std::int64_t written = scatter ? 2 * to.size() / count * distinct : to.size();
  return {4 * (from.size() + written),
          [=] { site.parts.exchange_kernel->move_vectors(site.stream, from, to, moves); },
          reader_of(site, to)};
}

inline Workload mean_workload(const Site& site) {
  const std::int64_t count = site.sizes.vector_count();
  const Tensor<float> vectors = some_floats(site, count * Sizes::kWidth);
  const MeanDivision mean{.count = count,
                          .width = Sizes::kWidth,
                          .stride = Sizes::kWidth,
                          .lengths = upload(site.stream, draws<std::int32_t>(count, 3), "lengths")};
  return {8 * vectors.size() + 4 * count,
          [=] { site.parts.exchange_kernel->divide_by_lengths(site.stream, vectors, {mean}); },
          reader_of(site, vectors)};
}

inline Workload codec_workload(const Site& site, bool widen) {
  const Tensor<float> floats = some_floats(site, site.sizes.vector_count() * Sizes::kWidth);
  const auto halves = upload(site.stream, draws<std::uint16_t>(floats.size(), 0x7C00), "halves");
  const auto call = [=] {
    if (widen)
      return site.parts.exchange_kernel->widen(site.stream, {Precision::Fp16}, halves, floats);
    site.parts.exchange_kernel->narrow(site.stream, {Precision::Fp16}, floats, halves);
  };
  return {6 * floats.size(), call, widen ? reader_of(site, floats) : reader_of(site, halves)};
}

inline Workload fill_workload(const Site& site) {
  const Tensor<float> values(site.stream, site.sizes.vector_count() * Sizes::kWidth, "values");
  return {4 * values.size(), [=] { site.parts.exchange_kernel->fill(site.stream, values, 1); },
          reader_of(site, values)};
}

inline void add_exchange_workloads(std::vector<NamedWorkload>& workloads) {
  workloads.insert(
      workloads.end(),
      {{"fill", fill_workload},
       {"permute vectors", [](const Site& site) { return move_workload(site, false); }},
       {"add vectors by index", [](const Site& site) { return move_workload(site, true); }},
       {"divide by bag length", mean_workload},
       {"narrow to fp16", [](const Site& site) { return codec_workload(site, false); }},
       {"widen from fp16", [](const Site& site) { return codec_workload(site, true); }}});
}

}  // namespace shardsim::gpu_bench
