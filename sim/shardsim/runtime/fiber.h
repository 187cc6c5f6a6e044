#pragma once

#include <cstddef>
#include <functional>
#include <memory>

namespace shardsim::sim::runtime {

class FiberStack;

/// A function with a stack of its own, which runs on the thread that made it.
class Fiber {
 public:
  /// `body` must not throw. Throws EnvironmentError if there is no room for a stack.
  explicit Fiber(std::function<void()> body);
  Fiber(const Fiber&) = delete;
  Fiber& operator=(const Fiber&) = delete;
  /// Nothing is unwound, so a fiber that was started must have been run to its end.
  ~Fiber();

  /// Runs the body until it suspends or ends.
  void resume();
  /// From inside the body: goes back to the caller of `resume`.
  void suspend();
  [[nodiscard]] bool has_ended() const { return has_ended_; }

 private:
  /// The C++ runtime's record of exceptions in flight, of which a thread has only one.
  struct ExceptionState {
    void* caught = nullptr;
    unsigned int uncaught = 0;
  };
  struct Entry;

  void swap_exception_state();

  std::function<void()> body_;
  std::unique_ptr<FiberStack> stack_;
  void* context_ = nullptr;
  void* caller_context_ = nullptr;
  const void* caller_stack_bottom_ = nullptr;
  std::size_t caller_stack_bytes_ = 0;
  ExceptionState exception_state_;
  bool has_ended_ = false;
};

}  // namespace shardsim::sim::runtime
