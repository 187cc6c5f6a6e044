#include "shardsim/train/dlrm_network.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "shardsim/core/error.h"
#include "shardsim/core/lookup.h"

namespace shardsim::dense {
namespace {

constexpr std::int64_t kDefaultBottomWidth = 64;
constexpr std::int64_t kMostParameters = std::int64_t{1} << 28;

void check_tables(const DlrmConfig& config, const std::vector<TableConfig>& tables) {
  if (tables.empty()) throw ConfigError("tables", "a DLRM needs a table", "Add one.");
  for (std::size_t i = 0; i < tables.size(); ++i) {
    if (tables[i].pooling == Pooling::None) {
      throw ConfigError(fmt::format("tables[{}].pooling", i),
                        "a DLRM takes one vector per sample, but this table gives one per id",
                        R"(Set pooling to "sum" or "mean".)");
    }
    if (config.type == DlrmType::Dlrm && tables[i].embedding_dim != tables[0].embedding_dim) {
      throw ConfigError(
          fmt::format("tables[{}].embedding_dim", i),
          fmt::format("dot products need equal widths, but this table is {} wide and the first {}",
                      tables[i].embedding_dim, tables[0].embedding_dim),
          R"(Give all tables one embedding_dim, or set model.type to "dlrm_v2".)");
    }
  }
}

void check_layers(const DlrmConfig& config, std::int64_t vector_width, bool has_bottom) {
  const std::vector<std::int64_t>& over = config.over_arch_layer_sizes;
  const std::vector<std::int64_t>& bottom = config.dense_arch_layer_sizes;
  const auto require_positive = [](const char* key, const std::vector<std::int64_t>& sizes) {
    if (std::ranges::all_of(sizes, [](std::int64_t size) { return size > 0; })) return;
    throw ConfigError(key, fmt::format("{} must be positive", key), "Use sizes of 1 or more.");
  };
  require_positive("model.over_arch_layer_sizes", over);
  require_positive("model.dense_arch_layer_sizes", bottom);
  require_positive("model.dcn_num_layers", {config.dcn_num_layers});
  require_positive("model.dcn_low_rank_dim", {config.dcn_low_rank_dim});
  if (over.empty() || over.back() != 1) {
    throw ConfigError("model.over_arch_layer_sizes",
                      "the last layer gives the logit, so its size must be 1",
                      "End over_arch_layer_sizes with 1, as in [64, 1].");
  }
  if (config.type == DlrmType::Dlrm && has_bottom && !bottom.empty() &&
      bottom.back() != vector_width) {
    throw ConfigError(
        "model.dense_arch_layer_sizes",
        fmt::format("the last dense layer is {} wide, but is multiplied with embeddings {} wide",
                    bottom.back(), vector_width),
        fmt::format("End dense_arch_layer_sizes with {}.", vector_width));
  }
}

}  // namespace

DlrmNetwork::DlrmNetwork(const DlrmConfig& config, const std::vector<TableConfig>& tables,
                         std::int64_t dense_count)
    : dense_count_(dense_count) {
  check_tables(config, tables);
  const std::int64_t vector_width = tables.front().embedding_dim;
  check_layers(config, vector_width, dense_count > 0);
  for (const Lookup& lookup : lookups_of(tables)) {
    embedding_width_ += tables[lookup.table].embedding_dim;
  }
  if (dense_count > 0) {
    std::vector<std::int64_t> sizes = config.dense_arch_layer_sizes;
    if (sizes.empty()) sizes = {kDefaultBottomWidth, vector_width};
    bottom_width_ = add_perceptrons(bottom_, "dense_arch.model", dense_count, sizes);
  }
  const std::span<const std::int64_t> over = config.over_arch_layer_sizes;
  std::int64_t width = add_interaction(config, vector_width);
  width = add_perceptrons(top_, "over_arch.model.0", width, over.first(over.size() - 1));
  top_.push_back(make_linear(parameters_, "over_arch.model.1", width, 1));
  if (parameters_.value_count() > kMostParameters) {
    throw ConfigError("model",
                      fmt::format("the dense layers would have {} parameters; the limit is {}",
                                  parameters_.value_count(), kMostParameters),
                      "Make the layers narrower.");
  }
}

std::int64_t DlrmNetwork::add_perceptrons(Layers& layers, const char* name, std::int64_t width,
                                          std::span<const std::int64_t> sizes) {
  for (std::size_t i = 0; i < sizes.size(); ++i) {
    const std::string key = fmt::format("{}._mlp.{}._linear", name, i);
    layers.push_back(make_linear(parameters_, key, width, sizes[i]));
    layers.push_back(make_relu());
    width = sizes[i];
  }
  return width;
}

std::int64_t DlrmNetwork::add_interaction(const DlrmConfig& config, std::int64_t vector_width) {
  const std::int64_t width = bottom_width_ + embedding_width_;
  if (config.type == DlrmType::DlrmV2) {
    top_.push_back(make_cross_network(parameters_, "inter_arch.crossnet", width,
                                      config.dcn_low_rank_dim, config.dcn_num_layers));
    return width;
  }
  // Without a bottom to pass on, the products alone would be too little: two tables give just one.
  const std::int64_t kept_width = bottom_width_ > 0 ? bottom_width_ : width;
  top_.push_back(make_dot_interaction(vector_width, kept_width));
  const std::int64_t count = width / vector_width;
  return kept_width + count * (count - 1) / 2;
}

Matrix DlrmNetwork::forward(const Pass& pass, std::span<float> features,
                            std::span<float> embeddings) {
  const std::int64_t samples = count_of(embeddings) / embedding_width_;
  require_size("dense features", count_of(features), samples * dense_count_);
  pass.math.begin_step();
  Matrix values = copy_of(pass.math, {features.data(), samples, dense_count_});
  for (const auto& layer : bottom_) values = layer->forward(pass, values);
  values = side_by_side(pass.math, values, {embeddings.data(), samples, embedding_width_});
  for (const auto& layer : top_) values = layer->forward(pass, values);
  return values;
}

Matrix DlrmNetwork::backward(const Pass& pass, Matrix logit_gradients) {
  const auto back_through = [&](const Layers& layers, Matrix gradient) {
    for (auto layer = layers.rbegin(); layer != layers.rend(); ++layer) {
      gradient = (*layer)->backward(pass, gradient);
    }
    return gradient;
  };
  const Matrix joined = back_through(top_, logit_gradients);
  back_through(bottom_, copy_of(pass.math, joined.part({0, bottom_width_})));
  return joined.part({bottom_width_, joined.columns});
}

}  // namespace shardsim::dense
