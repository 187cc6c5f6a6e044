#include "shardsim/comm/mpi_session.h"

namespace shardsim {

void require_mpi() {
  throw EnvironmentError(
      "this build of shardsim has no MPI\n"
      "  install Open MPI (apt install libopenmpi-dev openmpi-bin), then build again with "
      "SHARDSIM_MPI=ON");
}

std::unique_ptr<MpiSession> start_mpi(const MpiOptions& /*options*/) {
  require_mpi();
  return nullptr;
}

}  // namespace shardsim
