#include "shardsim/comm/launcher.h"

#include <fmt/core.h>

#include <cstdlib>
#include <optional>

#include "shardsim/core/error.h"

namespace shardsim {
namespace {

std::optional<std::int64_t> launcher_number(const char* variable) {
  const char* const text = std::getenv(variable);
  if (text == nullptr || *text == '\0') return std::nullopt;
  return std::strtoll(text, nullptr, 10);
}

// One launcher can run inside another, as mpirun does in a step of srun's, so the innermost counts.
const char* launchers_size_variable() {
  for (const char* variable : {"OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE"}) {
    if (launcher_number(variable)) return variable;
  }
  if (!is_in_srun_step()) return nullptr;
  for (const char* variable : {"SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"}) {
    if (launcher_number(variable)) return variable;
  }
  return nullptr;
}

[[noreturn]] void refuse_launcher(const char* variable, std::int32_t mpi_size) {
  throw EnvironmentError(fmt::format(
      "the launcher set {}={}, but MPI's world has size {}\n  Use the mpirun of the MPI that this "
      "program was built with. Under srun, name an interface that it supports, as in --mpi=pmix.",
      variable, *launcher_number(variable), mpi_size));
}

}  // namespace

bool is_in_srun_step() {
  constexpr std::int64_t kFirstSpecialStep = 0xfffffff0;
  const std::int64_t step = launcher_number("SLURM_STEP_ID").value_or(-1);
  return launcher_number("SLURM_PROCID") && step >= 0 && step < kFirstSpecialStep;
}

void require_launchers_size(std::int32_t mpi_size) {
  if (const char* const variable = launchers_size_variable()) {
    if (launcher_number(variable) != mpi_size) refuse_launcher(variable, mpi_size);
    return;
  }
  // PMIx gives no size, but a rank beyond the world shows the same fault.
  for (const char* variable : {"PMIX_RANK", "PMI_RANK"}) {
    if (launcher_number(variable) >= mpi_size) refuse_launcher(variable, mpi_size);
  }
}

}  // namespace shardsim
