// The host of a rank whose program is a C++ function.
#include <fmt/core.h>

#include <map>
#include <optional>
#include <utility>

#include "shardsim/runtime/fiber.h"
#include "shardsim/runtime/group.h"
#include "shardsim/runtime/simulated_device.h"

namespace shardsim::sim {
namespace runtime {
namespace {

/// Unwinds a rank when the run ends. A program's handlers for errors must not catch it.
struct RankCancelled {};

class FiberHost final : public Host, public RankContext {
 public:
  FiberHost(RunState& run, Group& world, Rank rank, const RankProgram& program)
      : Host(run, rank),
        program_(program),
        communicator_(make_simulated_communicator(*this, world, rank)) {}

  // The stack is taken late and returned early, so ranks that never wait for each other share a
  // few.
  void step() override {
    if (!fiber_) fiber_.emplace([this] { run_program(); });
    fiber_->resume();
    if (fiber_->has_ended()) fiber_.reset();
  }

  void leave_if_ending() const override {
    if (run().is_ending() && std::uncaught_exceptions() == 0) throw RankCancelled{};
  }

  Communicator& communicator() override { return *communicator_; }

  Device& device() override {
    const SimulationOptions& options = run().options;
    return device(
        {options.gpu ? DeviceKind::Cuda : DeviceKind::Cpu, rank() % options.world.local_size});
  }

  Device& device(DeviceId id) override {
    if (id.kind == DeviceKind::Host) throw InvariantError("the host is not a device with streams");
    return devices_.try_emplace({id.kind, id.index}, *this, id).first->second;
  }

  void stop_simulation() override {
    if (!run().is_ending()) run().report.stopped = true;
  }

 private:
  void run_program() {
    try {
      program_(*this);
      finish();
    } catch (const RankCancelled&) {
      return;
    } catch (...) {
      // A rank that throws may block in a destructor on a collective that its peers never reach.
      // The hang is then the error's consequence.
      std::optional<RuntimeFailure>& failure = run().report.failure;
      if (was_unwinding_ && failure && failure->kind == FailureKind::Deadlock) failure.reset();
      run().fail(failure_of(std::current_exception(), fmt::format("rank {}", rank()), rank(),
                            latest_step));
    }
  }

  void give_way() override {
    if (status() == Status::Running) run().scheduler.make_ready(*this);
    block();
  }

  void block() override {
    was_unwinding_ = std::uncaught_exceptions() > 0;
    fiber_->suspend();
  }

  void cancel() override {
    if (fiber_) step();
  }

  const RankProgram& program_;
  std::optional<Fiber> fiber_;
  bool was_unwinding_ = false;  ///< When it last gave way.
  std::unique_ptr<Communicator> communicator_;
  std::map<std::pair<DeviceKind, std::int32_t>, SimulatedDevice> devices_;
};

}  // namespace
}  // namespace runtime

RuntimeReport simulate(const SimulationOptions& options, const RankProgram& program) {
  return runtime::simulate_hosts(
      options, [&](runtime::RunState& run, runtime::Group& world, Rank rank) {
        return std::make_unique<runtime::FiberHost>(run, world, rank, program);
      });
}

}  // namespace shardsim::sim
