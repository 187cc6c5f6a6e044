// The only file that sees NCCL's header. The library is opened at run time, so that a program
// starts without it.

#include "shardsim/comm/nccl/link.h"

#include <dlfcn.h>
#include <fmt/core.h>
#include <nccl.h>

#include <cstdlib>
#include <cstring>
#include <utility>

#include "shardsim/comm/nccl_session.h"

namespace shardsim {
namespace nccl {
namespace {

constexpr const char* kLibraryRemedy =
    "install NCCL 2.14 or later, and put libnccl.so.2 on LD_LIBRARY_PATH or its path in "
    "SHARDSIM_NCCL_LIBRARY";

// Never closed: NCCL's threads may outlive its communicators.
void* open_library() {
  constexpr int kFlags = RTLD_NOW | RTLD_LOCAL;
  const char* const given = std::getenv("SHARDSIM_NCCL_LIBRARY");
  const bool is_given = given != nullptr && *given != '\0';
  if (void* library = ::dlopen(is_given ? given : "libnccl.so.2", kFlags)) return library;
  const std::string reason = ::dlerror();
  if (void* library = is_given ? nullptr : ::dlopen(SHARDSIM_NCCL_FOUND, kFlags)) return library;
  throw EnvironmentError(fmt::format("NCCL cannot be opened: {}\n  {}", reason, kLibraryRemedy));
}

void* find_function(void* library, const char* name) {
  if (void* function = ::dlsym(library, name)) return function;
  throw EnvironmentError(fmt::format("the NCCL library has no {}\n  {}", name, kLibraryRemedy));
}

struct Api {
  void* library = open_library();

// NOLINTBEGIN(bugprone-macro-parentheses): the argument is a name.
#define SHARDSIM_NCCL_FUNCTION(name) \
  decltype(&::name) name = reinterpret_cast<decltype(&::name)>(find_function(library, #name))
  // NOLINTEND(bugprone-macro-parentheses)
  SHARDSIM_NCCL_FUNCTION(ncclGetVersion);
  SHARDSIM_NCCL_FUNCTION(ncclGetErrorString);
  SHARDSIM_NCCL_FUNCTION(ncclGetLastError);
  SHARDSIM_NCCL_FUNCTION(ncclGetUniqueId);
  SHARDSIM_NCCL_FUNCTION(ncclCommInitRankConfig);
  SHARDSIM_NCCL_FUNCTION(ncclCommGetAsyncError);
  SHARDSIM_NCCL_FUNCTION(ncclGroupStart);
  SHARDSIM_NCCL_FUNCTION(ncclGroupEnd);
  SHARDSIM_NCCL_FUNCTION(ncclSend);
  SHARDSIM_NCCL_FUNCTION(ncclRecv);
  SHARDSIM_NCCL_FUNCTION(ncclCommFinalize);
  SHARDSIM_NCCL_FUNCTION(ncclCommDestroy);
  SHARDSIM_NCCL_FUNCTION(ncclCommAbort);
#undef SHARDSIM_NCCL_FUNCTION
};

const Api& api() {
  static const Api kApi;
  return kApi;
}

bool is_error(ncclResult_t result) { return result != ncclSuccess && result != ncclInProgress; }

void require_no_error(ncclResult_t result, const char* what) {
  if (!is_error(result)) return;
  const char* const details = api().ncclGetLastError(nullptr);
  const bool has_details = details != nullptr && *details != '\0';
  const std::string message = fmt::format(
      "{} failed: {}{}{}\n  run again with NCCL_DEBUG=INFO for NCCL's own account", what,
      api().ncclGetErrorString(result), has_details ? ": " : "", has_details ? details : "");
  if (result == ncclInvalidArgument || result == ncclInvalidUsage) throw InvariantError(message);
  throw EnvironmentError(message);
}

class NonBlockingLink final : public Link {
 public:
  NonBlockingLink() = default;
  NonBlockingLink(const NonBlockingLink&) = delete;
  NonBlockingLink& operator=(const NonBlockingLink&) = delete;

  // It also ends the kernels that wait for a peer, which would hold up their streams for ever.
  ~NonBlockingLink() override {
    if (comm_ != nullptr) api_.ncclCommAbort(comm_);
  }

  void join(const ncclUniqueId& id, Rank rank, std::int32_t rank_count) {
    config_.blocking = 0;
    require_no_error(api_.ncclCommInitRankConfig(&comm_, rank_count, id, rank, &config_),
                     "ncclCommInitRankConfig");
  }

  bool is_ready() override {
    ncclResult_t state = ncclSuccess;
    require_no_error(api_.ncclCommGetAsyncError(comm_, &state), "ncclCommGetAsyncError");
    require_no_error(state, "NCCL's work in the background");
    return state == ncclSuccess;
  }

  void launch(std::span<const Message> messages, void* native) override {
    auto* const stream = static_cast<cudaStream_t>(native);
    require_no_error(api_.ncclGroupStart(), "ncclGroupStart");
    ncclResult_t result = ncclSuccess;
    for (const Message& each : messages) {
      result = each.to != nullptr
                   ? api_.ncclRecv(each.to, each.size_bytes, ncclUint8, each.peer, comm_, stream)
                   : api_.ncclSend(each.from, each.size_bytes, ncclUint8, each.peer, comm_, stream);
      if (is_error(result)) break;
    }
    // A group belongs to its thread, and must be closed whatever happened in it.
    const ncclResult_t ending = api_.ncclGroupEnd();
    require_no_error(result, "ncclSend or ncclRecv");
    require_no_error(ending, "ncclGroupEnd");
  }

  void finalize() override { require_no_error(api_.ncclCommFinalize(comm_), "ncclCommFinalize"); }

  void destroy() override {
    require_no_error(api_.ncclCommDestroy(std::exchange(comm_, nullptr)), "ncclCommDestroy");
  }

 private:
  const Api& api_ = api();
  ncclConfig_t config_ = NCCL_CONFIG_INITIALIZER;
  ncclComm_t comm_ = nullptr;
};

}  // namespace

std::vector<std::byte> make_unique_id() {
  ncclUniqueId id{};
  require_no_error(api().ncclGetUniqueId(&id), "ncclGetUniqueId");
  const std::span<const std::byte> bytes = std::as_bytes(std::span(id.internal));
  return {bytes.begin(), bytes.end()};
}

std::unique_ptr<Link> open_link(std::span<const std::byte> unique_id, Rank rank,
                                std::int32_t rank_count) {
  ncclUniqueId id{};
  SHARDSIM_ASSERT(unique_id.size() == sizeof(id));
  std::memcpy(&id, unique_id.data(), sizeof(id));
  auto link = std::make_unique<NonBlockingLink>();
  link->join(id, rank, rank_count);
  return link;
}

}  // namespace nccl

// Releases before 2.14 lack the functions of non-blocking communicators, and are refused for that.
NcclLibrary require_nccl() {
  int code = 0;
  nccl::require_no_error(nccl::api().ncclGetVersion(&code), "ncclGetVersion");
  return {fmt::format("{}.{}.{}", code / 10'000, code / 100 % 100, code % 100),
          ::dlsym(nccl::api().library, "nccl_is_stand_in") != nullptr};
}

}  // namespace shardsim
