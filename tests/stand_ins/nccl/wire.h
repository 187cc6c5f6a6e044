#pragma once

#include <nccl.h>

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

// How the stand-in's processes reach each other: through files that appear whole.
namespace nccl_stand_in {

/// A documented rule was broken.
struct Violation {
  ncclResult_t result;
  std::string rule;
};

/// Empty if the environment names none.
[[nodiscard]] std::string folder();
void log(const std::string& line);

/// False if a file of that name is there already.
bool publish(const std::string& name, const std::string& bytes);
[[nodiscard]] std::optional<std::string> contents(const std::string& name);

struct Transfer {
  std::string communicator;
  int own_device = 0;
  int peer_device = 0;
  const void* from = nullptr;  ///< Null in a receive.
  void* to = nullptr;
  std::size_t count = 0;
  ncclDataType_t type = ncclUint8;
};

/// The transfers of one group. They go on together, and a send ends only when it has been received.
/// The messages between two devices form one sequence, whatever their communicators.
class Kernel {
 public:
  explicit Kernel(const std::vector<Transfer>& transfers);

  /// Whether it has ended. Throws Violation.
  bool advance();

 private:
  struct Step {
    Transfer transfer;
    std::string file;
  };

  std::vector<Step> steps_;
  bool has_started_ = false;
};

}  // namespace nccl_stand_in
