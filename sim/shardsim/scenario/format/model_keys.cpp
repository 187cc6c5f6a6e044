#include "shardsim/scenario/format/keys.h"

namespace shardsim::sim {

void model_keys(Section& top, Scenario& scenario) {
  top.optional_child("model", scenario.model, [](Section& keys, DlrmConfig& model) {
    constexpr Bounds kWidth{1, 1 << 16};
    const DlrmConfig base;
    keys.field("type", model.type, base.type);
    keys.field("dense_arch_layer_sizes", model.dense_arch_layer_sizes, base.dense_arch_layer_sizes,
               kWidth);
    keys.field("over_arch_layer_sizes", model.over_arch_layer_sizes, base.over_arch_layer_sizes,
               kWidth);
    keys.only_when(model.type == DlrmType::DlrmV2, R"(type is "dlrm_v2")", [&] {
      keys.field("dcn_num_layers", model.dcn_num_layers, base.dcn_num_layers, {1, 64});
      keys.field("dcn_low_rank_dim", model.dcn_low_rank_dim, base.dcn_low_rank_dim, kWidth);
    });
    keys.field("optimizer", model.optimizer, base.optimizer);
    keys.alias("lr", "learning_rate");
    keys.field("learning_rate", model.learning_rate, base.learning_rate);
    keys.field("holdout", model.holdout, base.holdout, kFraction);
    keys.field("shuffle_buffer", model.shuffle_buffer, base.shuffle_buffer, kAtLeastOne);
  });
}

}  // namespace shardsim::sim
