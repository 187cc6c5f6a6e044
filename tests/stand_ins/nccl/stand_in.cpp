#include "tests/stand_ins/nccl/stand_in.h"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <deque>
#include <memory>
#include <mutex>
#include <set>
#include <sstream>
#include <utility>

#include "tests/stand_ins/nccl/wire.h"

// Never freed, so that a use after its end can be told.
struct ncclComm {  // NOLINT(readability-identifier-naming): NCCL's header names it.
  std::string id;
  int rank = 0;
  int rank_count = 0;
  int device = 0;
  std::vector<int> devices;  // By rank.
  ncclResult_t state = ncclInProgress;
  std::function<bool()> background;  // What is in progress, until it says that it is done.
  int polls = 0;
  int launch_count = 0;
  int open_kernel_count = 0;
  bool is_finalized = false;
  bool has_ended = false;
};

namespace nccl_stand_in {
namespace {

struct Group {
  int depth = 0;
  bool has_init = false;
  ncclComm* comm = nullptr;
  void* stream = nullptr;
  std::vector<Transfer> transfers;
};

struct Process {
  std::mutex mutex;
  std::deque<ncclComm> comms;
  std::set<int> devices_in_a_group;
  NcclStandInLauncher launcher = nullptr;
  std::string last_error;
  int id_count = 0;
} process;

thread_local Group group;
thread_local int current_device = ::getpid();

void require(bool holds, const char* rule, ncclResult_t result = ncclInvalidUsage) {
  if (!holds) throw Violation{result, rule};
}

ncclResult_t refuse(const Violation& violation) {
  process.last_error = violation.rule;
  log("refused: " + violation.rule);
  return violation.result;
}

ncclResult_t call(const std::function<ncclResult_t()>& body) {
  const std::lock_guard lock(process.mutex);
  try {
    return body();
  } catch (const Violation& violation) {
    return refuse(violation);
  }
}

void require_alive(const ncclComm* comm) {
  require(comm != nullptr, "the communicator is null", ncclInvalidArgument);
  require(!comm->has_ended, "the communicator is used after its abort or destruction");
  const bool is_own_group = group.comm != nullptr && group.comm->device == comm->device;
  require(is_own_group || !process.devices_in_a_group.contains(comm->device),
          "two threads use one device's communicators at once");
}

void require_idle(const ncclComm* comm) {
  require_alive(comm);
  require(comm->state != ncclInProgress, "the communicator is used while ncclInProgress");
  require(comm->state == ncclSuccess, "after an error, a communicator can only be aborted");
}

bool is_faulty(const ncclComm& comm, const std::string& kind) {
  const char* const text = std::getenv("NCCL_STAND_IN_FAULT");
  std::istringstream words(text == nullptr ? "" : text);
  std::string given;
  int rank = 0;
  int launch = 0;
  return words >> given >> rank >> launch && given == kind && rank == comm.rank &&
         comm.launch_count >= launch;
}

/// Work that meets an error never ends, as in NCCL.
bool advance(ncclComm& comm, const std::function<bool()>& work) {
  if (is_faulty(comm, "error")) {
    process.last_error = "an injected fault";
    comm.state = ncclSystemError;
  }
  const bool has_failed = comm.state != ncclSuccess && comm.state != ncclInProgress;
  try {
    return !has_failed && !is_faulty(comm, "stall") && work();
  } catch (const Violation& violation) {
    comm.state = refuse(violation);
    return false;
  }
}

ncclResult_t start_in_background(ncclComm& comm, std::function<bool()> work) {
  comm.background = std::move(work);
  comm.polls = 0;
  return comm.state = ncclInProgress;
}

/// Ends when every rank has come to `stage`, and then knows their devices.
std::function<bool()> rendezvous(ncclComm& comm, const std::string& stage) {
  return [&comm, prefix = comm.id + "-" + stage + "-", has_come = false]() mutable {
    const char* const own_host = std::getenv("NCCL_HOSTID");
    require(std::exchange(has_come, true) ||
                publish(prefix + std::to_string(comm.rank),
                        std::to_string(comm.rank_count) + " " + std::to_string(comm.device) + " " +
                            (own_host != nullptr ? own_host : "")),
            "two processes have the same rank");
    std::vector<int> devices;
    std::set<std::pair<std::string, int>> taken;
    for (int rank = 0; rank < comm.rank_count; ++rank) {
      const std::optional<std::string> card = contents(prefix + std::to_string(rank));
      if (!card) return false;
      int rank_count = 0;
      int device = 0;
      std::string host;
      std::istringstream(*card) >> rank_count >> device >> host;
      require(rank_count == comm.rank_count, "ranks disagree on how many they are");
      require(taken.emplace(host, device).second, "two ranks share a device");
      devices.push_back(device);
    }
    comm.devices = devices;
    return true;
  };
}

void require_own_transfers_paired(const std::vector<Transfer>& transfers) {
  int unpaired = 0;
  for (const Transfer& each : transfers) {
    if (each.peer_device == each.own_device) unpaired += each.from != nullptr ? 1 : -1;
  }
  require(unpaired == 0, "a rank's send to itself and its receive must be in one group");
}

ncclResult_t end_group() {
  const Group ended = std::exchange(group, {});
  if (ended.comm == nullptr) return ended.has_init ? ncclInProgress : ncclSuccess;
  ncclComm& comm = *ended.comm;
  process.devices_in_a_group.erase(comm.device);
  require(!ended.has_init, "a group mixes initialisation with communication");
  require_own_transfers_paired(ended.transfers);
  ++comm.launch_count;
  const auto kernel = [shared = std::make_shared<Kernel>(ended.transfers)] {
    return shared->advance();
  };
  if (process.launcher == nullptr) return start_in_background(comm, kernel);
  return start_in_background(comm, [&comm, kernel, stream = ended.stream] {
    ++comm.open_kernel_count;
    process.launcher(stream, [&comm, kernel] {
      const std::lock_guard lock(process.mutex);
      const bool has_ended = comm.has_ended || advance(comm, kernel);
      comm.open_kernel_count -= has_ended ? 1 : 0;
      return has_ended;
    });
    return true;
  });
}

ncclResult_t add_transfer(ncclComm* comm, Transfer transfer, int peer, void* stream) {
  require_idle(comm);
  require(!comm->is_finalized, "the communicator is used after ncclCommFinalize");
  require(peer >= 0 && peer < comm->rank_count, "no such peer", ncclInvalidArgument);
  require(transfer.type < ncclNumTypes, "no such type", ncclInvalidArgument);
  require(transfer.from != nullptr || transfer.to != nullptr, "a buffer is null",
          ncclInvalidArgument);
  require(group.comm == nullptr || (group.comm == comm && group.stream == stream),
          "the stand-in takes one communicator and one stream in a group");
  transfer.communicator = comm->id;
  transfer.own_device = comm->device;
  transfer.peer_device = comm->devices[peer];
  group.comm = comm;
  group.stream = stream;
  group.transfers.push_back(std::move(transfer));
  process.devices_in_a_group.insert(comm->device);
  return group.depth == 0 ? end_group() : ncclSuccess;
}

ncclResult_t end_communicator(ncclComm& comm, const char* how) {
  require(group.comm != &comm, "a communicator ends inside a group that uses it");
  comm.has_ended = true;
  log(how + (" rank " + std::to_string(comm.rank)));
  return ncclSuccess;
}

}  // namespace
}  // namespace nccl_stand_in

using namespace nccl_stand_in;  // NOLINT(google-build-using-namespace): the C API is global.

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
void nccl_is_stand_in() {}
void nccl_stand_in_set_device(int device) { current_device = device; }
void nccl_stand_in_set_launcher(NcclStandInLauncher launcher) { process.launcher = launcher; }

const char* ncclGetErrorString(ncclResult_t result) {
  return result == ncclSystemError ? "system error in the stand-in" : "refused by the stand-in";
}

const char* ncclGetLastError(ncclComm_t /*comm*/) { return process.last_error.c_str(); }

ncclResult_t ncclGetVersion(int* version) {
  *version = NCCL_VERSION_CODE;
  return ncclSuccess;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  return call([&] {
    const std::string name =
        "id-" + std::to_string(::getpid()) + "-" + std::to_string(process.id_count++);
    require(!folder().empty() && publish(name, ""), "NCCL_STAND_IN_FOLDER names no folder",
            ncclSystemError);
    *id = {};
    name.copy(id->internal, name.size());
    return ncclSuccess;
  });
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int rank_count, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  return call([&] {
    const ncclConfig_t initial = NCCL_CONFIG_INITIALIZER;
    require(config == nullptr || (config->magic == initial.magic && config->size == initial.size),
            "the config did not start as NCCL_CONFIG_INITIALIZER", ncclInvalidArgument);
    require(config != nullptr && config->blocking == 0,
            "a blocking communicator cannot be aborted safely");
    require(rank >= 0 && rank < rank_count, "no such rank", ncclInvalidArgument);
    id.internal[NCCL_UNIQUE_ID_BYTES - 1] = '\0';
    const std::string name = id.internal;
    require(name.starts_with("id-") && contents(name), "the id is not from ncclGetUniqueId");
    *comm = &process.comms.emplace_back(
        ncclComm{.id = name, .rank = rank, .rank_count = rank_count, .device = current_device});
    group.has_init = group.depth > 0;
    return start_in_background(**comm, rendezvous(**comm, "init"));
  });
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) {
  return call([&] {
    require_alive(comm);
    if (comm->state == ncclInProgress && comm->polls++ > 0 && advance(*comm, comm->background)) {
      comm->state = ncclSuccess;
    }
    *state = comm->state;
    return ncclSuccess;
  });
}

ncclResult_t ncclGroupStart() {
  ++group.depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  return call([] {
    require(group.depth > 0, "ncclGroupEnd has no ncclGroupStart");
    return --group.depth > 0 ? ncclSuccess : end_group();
  });
}

ncclResult_t ncclSend(const void* from, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  return call([&] {
    return add_transfer(comm, {.from = from, .count = count, .type = type}, peer, stream);
  });
}

ncclResult_t ncclRecv(void* to, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return call(
      [&] { return add_transfer(comm, {.to = to, .count = count, .type = type}, peer, stream); });
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  return call([&] {
    require_idle(comm);
    require(!std::exchange(comm->is_finalized, true), "the communicator is finalized twice");
    return start_in_background(*comm, [comm, all_have_come = rendezvous(*comm, "end")] {
      return comm->open_kernel_count == 0 && all_have_come();
    });
  });
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  return call([&] {
    require_idle(comm);
    require(comm->is_finalized, "without ncclCommFinalize, ncclCommDestroy may block");
    return end_communicator(*comm, "destroyed");
  });
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  return call([&] {
    require_alive(comm);
    return end_communicator(*comm, "aborted");
  });
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
