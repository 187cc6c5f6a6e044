#pragma once

#include <string>

// What --version prints: the release, and what of MPI, CUDA, NCCL, SIMD and Arrow can be used here.
namespace shardsim::cli {

[[nodiscard]] std::string version_text();
[[nodiscard]] std::string version_json();

}  // namespace shardsim::cli
