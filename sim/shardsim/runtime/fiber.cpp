#include "shardsim/runtime/fiber.h"

#include <cxxabi.h>
#include <sys/mman.h>

#include <boost/context/detail/fcontext.hpp>
#include <cstring>
#include <utility>
#include <vector>

#include "shardsim/core/error.h"

#if defined(__has_feature)
#if __has_feature(address_sanitizer)
#define SHARDSIM_ANNOTATE_FIBERS
#endif
#elif defined(__SANITIZE_ADDRESS__)
#define SHARDSIM_ANNOTATE_FIBERS
#endif
#ifdef SHARDSIM_ANNOTATE_FIBERS
#include <sanitizer/asan_interface.h>
#endif

// Boost's bare switch is used rather than its fiber class, which enters and leaves a stack at
// points where AddressSanitizer cannot be told.
namespace shardsim::sim::runtime {

namespace fcontext = boost::context::detail;

/// Pages are mapped as they are touched. An overflow runs into the guard below.
class FiberStack {
 public:
  static constexpr std::size_t kBytes = std::size_t{1} << 20U;

  FiberStack()
      : mapping_(::mmap(nullptr, kGuardBytes + kBytes, PROT_NONE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0)) {
    if (mapping_ != MAP_FAILED && ::mprotect(bottom(), kBytes, PROT_READ | PROT_WRITE) == 0) return;
    if (mapping_ != MAP_FAILED) ::munmap(mapping_, kGuardBytes + kBytes);
    throw EnvironmentError(
        "there is no room for another rank's stack\n"
        "  use fewer ranks, or raise vm.max_map_count to more than twice their number");
  }
  FiberStack(const FiberStack&) = delete;
  FiberStack& operator=(const FiberStack&) = delete;
  ~FiberStack() { ::munmap(mapping_, kGuardBytes + kBytes); }

  [[nodiscard]] std::byte* bottom() const {
    return static_cast<std::byte*>(mapping_) + kGuardBytes;
  }

 private:
  static constexpr std::size_t kGuardBytes = std::size_t{64} << 10U;

  void* mapping_;
};

namespace {

constexpr std::size_t kMostPooledStacks = 256;
thread_local std::vector<std::unique_ptr<FiberStack>> pooled_stacks;

#ifdef SHARDSIM_ANNOTATE_FIBERS
constexpr auto start_switch = __sanitizer_start_switch_fiber;
constexpr auto finish_switch = __sanitizer_finish_switch_fiber;
void forget_frames(const FiberStack& stack) {
  ASAN_UNPOISON_MEMORY_REGION(stack.bottom(), FiberStack::kBytes);
}
#else
void start_switch(void** /*saved*/, const void* /*bottom*/, std::size_t /*size*/) {}
void finish_switch(void* /*saved*/, const void** /*bottom*/, std::size_t* /*size*/) {}
void forget_frames(const FiberStack& /*stack*/) {}
#endif

}  // namespace

struct Fiber::Entry {
  // Not instrumented, because its frame outlives the sanitizer's record of this stack.
  [[gnu::no_sanitize_address]] static void run(fcontext::transfer_t from) noexcept {
    Fiber& fiber = *static_cast<Fiber*>(from.data);
    fiber.caller_context_ = from.fctx;
    finish_switch(nullptr, &fiber.caller_stack_bottom_, &fiber.caller_stack_bytes_);
    fiber.body_();
    fiber.has_ended_ = true;
    start_switch(nullptr, fiber.caller_stack_bottom_, fiber.caller_stack_bytes_);
    fcontext::jump_fcontext(fiber.caller_context_, nullptr);
  }
};

Fiber::Fiber(std::function<void()> body) : body_(std::move(body)) {
  if (pooled_stacks.empty()) {
    stack_ = std::make_unique<FiberStack>();
  } else {
    stack_ = std::move(pooled_stacks.back());
    pooled_stacks.pop_back();
  }
  context_ = fcontext::make_fcontext(stack_->bottom() + FiberStack::kBytes, FiberStack::kBytes,
                                     Entry::run);
}

Fiber::~Fiber() {
  forget_frames(*stack_);
  if (pooled_stacks.size() < kMostPooledStacks) pooled_stacks.push_back(std::move(stack_));
}

void Fiber::resume() {
  SHARDSIM_ASSERT(!has_ended_);
  swap_exception_state();
  void* saved = nullptr;
  start_switch(&saved, stack_->bottom(), FiberStack::kBytes);
  context_ = fcontext::jump_fcontext(context_, this).fctx;
  finish_switch(saved, nullptr, nullptr);
  swap_exception_state();
}

void Fiber::suspend() {
  void* saved = nullptr;
  start_switch(&saved, caller_stack_bottom_, caller_stack_bytes_);
  caller_context_ = fcontext::jump_fcontext(caller_context_, nullptr).fctx;
  finish_switch(saved, &caller_stack_bottom_, &caller_stack_bytes_);
}

// Without this, fibers that switch inside `catch` would rethrow each other's exceptions.
void Fiber::swap_exception_state() {
  void* const thread_state = abi::__cxa_get_globals();
  const ExceptionState incoming = exception_state_;
  std::memcpy(&exception_state_, thread_state, sizeof(ExceptionState));
  std::memcpy(thread_state, &incoming, sizeof(ExceptionState));
}

}  // namespace shardsim::sim::runtime
