// Takes the place of link.cpp where NCCL's header was not found.

#include "shardsim/comm/nccl/link.h"
#include "shardsim/comm/nccl_session.h"

namespace shardsim {

NcclLibrary require_nccl() {
  throw EnvironmentError(
      "this build of shardsim has no NCCL\n"
      "  install the CUDA Toolkit and NCCL's header, then configure and build again");
}

std::vector<std::byte> nccl::make_unique_id() {
  require_nccl();
  return {};
}

std::unique_ptr<nccl::Link> nccl::open_link(std::span<const std::byte> /*unique_id*/, Rank /*rank*/,
                                            std::int32_t /*rank_count*/) {
  require_nccl();
  return nullptr;
}

}  // namespace shardsim
