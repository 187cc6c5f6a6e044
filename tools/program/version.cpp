#include <arrow/config.h>
#include <arrow/util/compression.h>
#include <fmt/core.h>
#include <parquet/types.h>

#include <vector>

#include "shardsim/comm/nccl_session.h"
#include "shardsim/core/text.h"
#include "shardsim/kernels/lookup_kernel.h"
#include "shardsim/report/document.h"
#include "tools/program/program.h"

namespace shardsim::cli {
namespace {

struct Ability {
  const char* title;
  const char* key;
  bool is_usable = false;
  std::string detail;  ///< What there is, or why there is none.
};

Ability probe_ability(const char* title, const char* key, std::string (*describe)()) {
  try {
    return {title, key, true, describe()};
  } catch (const EnvironmentError& error) {
    const std::string reason = error.what();
    return {title, key, false, reason.substr(0, reason.find('\n'))};
  }
}

std::string describe_mpi() {
  require_mpi();
  return "built in";
}

std::string describe_cuda() {
  if (const std::optional<std::string> reason = why_no_cuda()) throw EnvironmentError(*reason);
  return shardsim::counted(cuda_gpu_count(), "GPU");
}

// An Arrow that was built from source may lack a compression that a Parquet file uses.
std::string describe_arrow() {
  std::string codecs;
  for (const auto codec :
       {arrow::Compression::SNAPPY, arrow::Compression::GZIP, arrow::Compression::ZSTD,
        arrow::Compression::LZ4, arrow::Compression::BROTLI}) {
    if (!parquet::IsCodecSupported(codec) || !arrow::util::Codec::IsAvailable(codec)) continue;
    codecs += (codecs.empty() ? "" : ", ") + arrow::util::Codec::GetCodecAsString(codec);
  }
  return fmt::format("{}; Parquet with {}", arrow::GetBuildInfo().version_string, codecs);
}

std::vector<Ability> abilities() {
  return {probe_ability("MPI", "mpi", describe_mpi), probe_ability("CUDA", "cuda", describe_cuda),
          probe_ability("NCCL", "nccl", [] { return require_nccl().version; }),
          probe_ability("SIMD", "simd", [] { return std::string(cpu_simd_target()); }),
          probe_ability("Arrow", "arrow", describe_arrow)};
}

}  // namespace

std::string version_text() {
  std::string text = "shardsim " SHARDSIM_VERSION "\n";
  for (const Ability& ability : abilities()) {
    text += fmt::format("  {:<5} {:<4} {}\n", ability.title, ability.is_usable ? "yes" : "no",
                        shardsim::printable(ability.detail));
  }
  return text;
}

Json version_json() {
  Json json = {{"version", SHARDSIM_VERSION}};
  for (const Ability& ability : abilities()) {
    json[ability.key] = {{"usable", ability.is_usable}, {"detail", ability.detail}};
  }
  return sim::json_document(true, std::move(json));
}

}  // namespace shardsim::cli
