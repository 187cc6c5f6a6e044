#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "tools/explain/evidence.h"

// PyTorch's flight-recorder dumps. Their versions differ in many small ways, so what is read goes
// by the keys that are there.
namespace shardsim::explain {

/// One recorder of one process.
struct Dump {
  struct Calls {
    std::string name;
    bool is_gloo = false;
    bool is_default = false;
    std::vector<Rank> listed;
    std::int64_t least_size = 0;
    std::string flaw;
    Track track;
  };

  std::string path;
  Rank rank = 0;
  bool is_gloo = false;
  bool is_recording = true;
  bool has_wrapped = false;
  bool has_frames = false;
  bool may_have_timed_out = false;
  bool has_unrecorded_transfers = false;
  std::int64_t newest_group_size = 0;  ///< All that gloo records of its groups. 0 for NCCL.
  std::int64_t most_unlisted = 0;
  std::int64_t first_ns = 0;
  std::int64_t timeout_ns = 0;
  std::string doubt;
  std::vector<Calls> groups;
  Entry last;
  std::optional<std::size_t> last_group;
};

/// From a file's first bytes.
[[nodiscard]] bool is_dump(std::string_view start);

/// Throws FormatError, or NamesCode. `written_ns` is the file's time of change, or 0. The entries
/// point into `evidence`.
[[nodiscard]] Dump read_dump(std::string_view bytes, std::int64_t written_ns, Evidence& evidence);

}  // namespace shardsim::explain
