// Our side of the lookup comparisons: the fused kernel, launched on a stream as a model launches
// it.

#include <algorithm>
#include <memory>
#include <vector>

#include "bench/workers/bare_read.h"
#include "bench/workers/requests.h"
#include "shardsim/device/cpu_device.h"
#include "shardsim/device/thread_pool.h"
#include "shardsim/kernels/lookup_kernel.h"

namespace shardsim::bench {
namespace {

class Lookups {
 public:
  Json operator()(const Json& request) {
    const std::string action = request.at("action");
    if (action == "make tables") return make_tables(request);
    if (action == "load batches") return load_batches(request);
    if (action == "write output") {
      write_array(request.at("path"), forward(batches_.at(request.at("batch"))).span());
      return Json::object();
    }
    set_cpu_thread_count(request.at("threads"));
    // The first batch warms up the code and the threads, and is not timed.
    const std::vector<std::size_t> numbers = request.at("batches");
    const auto run = [&](std::size_t number) { perform(action, request, batches_.at(number)); };
    for (int call = 0; call < request.at("warm_up_calls"); ++call) run(numbers.front());
    return {
        {"seconds", seconds_of([&] { std::for_each(numbers.begin() + 1, numbers.end(), run); })}};
  }

 private:
  /// Writes the tables' weights one after the other, for the peers to start from.
  Json make_tables(const Json& request) {
    batches_.clear();
    stores_.clear();
    std::ofstream file(request.at("path").get<std::string>(), std::ios::binary);
    const bool fp16 = request.at("fp16");
    for (const std::int64_t row_count : request.at("rows")) {
      const TableConfig table{.name = "table" + std::to_string(stores_.size()),
                              .num_embeddings = row_count,
                              .embedding_dim = request.at("dim"),
                              .data_type = fp16 ? Precision::Fp16 : Precision::Fp32,
                              .optimizer = {.type = OptimizerType::RowwiseAdagrad}};
      stores_.push_back(
          std::make_shared<RowStore>(*stream_, EmbeddingsConfig{.dyadic_weights = true}, table,
                                     Range{0, row_count}, Range{0, table.embedding_dim}));
      SHARDSIM_ASSERT(!stores_.back()->sparse());
      const RowAccessor& store = stores_.back()->accessor();
      file.write(static_cast<const char*>(store.weights), row_count * row_bytes_of(store));
    }
    SHARDSIM_ASSERT(file.flush().good());
    return {{"simd", cpu_simd_target()}};
  }

  Json load_batches(const Json& request) {
    const std::int64_t bag_count = request.at("bags");
    const std::int64_t width = stores_.front()->width();
    const auto offsets = read_array<std::int64_t>(request.at("offsets"));
    LookupBatch batch{.stores = stores_, .offsets = upload(*stream_, offsets, "offsets")};
    for (std::int32_t store = 0; store < count_of(stores_); ++store) {
      const Range bags{store * bag_count, (store + 1) * bag_count};
      batch.runs.push_back({.store = store,
                            .bags = bags,
                            .ids = {offsets[bags.begin], offsets[bags.end]},
                            .vector_offset = store * width,
                            .vector_stride = count_of(stores_) * width});
    }
    batches_.clear();
    const auto rows = upload(*stream_, read_array<std::int64_t>(request.at("ids")), "rows");
    for (std::int64_t first = 0; first < rows.size(); first += offsets.back()) {
      batch.rows = rows.slice({first, first + offsets.back()});
      batches_.push_back(batch);
    }
    gradients_ = upload(*stream_, read_array<float>(request.at("gradients")), "gradients");
    return Json::object();
  }

  Tensor<float> forward(const LookupBatch& batch) {
    Tensor<float> output(*stream_, gradients_.size(), "output");
    kernel_->forward(*stream_, batch, output);
    return output;
  }

  void perform(const std::string& action, const Json& request, const LookupBatch& batch) {
    if (action == "read") {
      const Tensor<float> output(*stream_, gradients_.size(), "output");
      read_rows_barely(batch, output.span(), request.at("lines"), request.at("level"));
      return;
    }
    const Tensor<float> output = forward(batch);
    if (action == "forward") return;
    const OptimizerConfig optimizer{
        .type = action == "sgd" ? OptimizerType::Sgd : OptimizerType::RowwiseAdagrad,
        .learning_rate = request.at("learning_rate")};
    kernel_->backward_update(*stream_, batch, gradients_,
                             std::vector<UpdateStep>(stores_.size(), {optimizer}));
  }

  std::unique_ptr<Device> device_ = make_cpu_device();
  std::unique_ptr<Stream> stream_ = device_->create_stream("lookups");
  std::shared_ptr<const LookupKernel> kernel_ = make_cpu_fused_kernel();
  std::vector<std::shared_ptr<RowStore>> stores_;
  std::vector<LookupBatch> batches_;
  Tensor<float> gradients_;
};

}  // namespace
}  // namespace shardsim::bench

int main() { return shardsim::bench::serve_requests(shardsim::bench::Lookups()); }
