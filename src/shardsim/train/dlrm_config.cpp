#include "shardsim/train/dlrm_config.h"

namespace shardsim {

SHARDSIM_DEFINE_NAMES(DlrmType, "dlrm", "dlrm_v2")
SHARDSIM_DEFINE_NAMES(DenseOptimizerType, "sgd", "adagrad")

}  // namespace shardsim
