#include <fmt/core.h>
#include <unistd.h>

#include <climits>
#include <csignal>
#include <cstdio>
#include <numeric>

#include "shardsim/comm/launcher.h"
#include "shardsim/comm/mpi/job.h"
#include "shardsim/mpi.h"

namespace shardsim {
namespace mpi {
namespace {

void on_termination(int /*signal*/) {
  constexpr unsigned int kSecondsLeft = 2;
  is_job_ending = true;
  // SIGALRM ends a process that is in no collective and so never looks at the flag.
  ::alarm(kSecondsLeft);
}

// A handler of the program's own is left alone.
void put_off_termination() {
  struct sigaction action {};
  if (::sigaction(SIGTERM, nullptr, &action) != 0 || action.sa_handler != SIG_DFL) return;
  action.sa_handler = on_termination;
  action.sa_flags = static_cast<int>(SA_RESETHAND | SA_RESTART);
  ::sigaction(SIGTERM, &action, nullptr);
}

void validate_options(const MpiOptions& options) {
  if (options.timeout.count() <= 0 || options.timeout > std::chrono::days(365)) {
    throw ConfigError("timeout", fmt::format("the timeout is {} ms", options.timeout.count()),
                      "use a positive time of at most a year");
  }
  if (options.chunk_bytes == 0 || options.chunk_bytes > INT_MAX) {
    throw ConfigError("chunk_bytes", fmt::format("chunks have {} bytes", options.chunk_bytes),
                      fmt::format("use 1 to {}", INT_MAX));
  }
}

MPI_Comm duplicate(MPI_Comm comm, std::chrono::milliseconds timeout) {
  // MPI may write the handle until the request is complete, which after a timeout is never.
  auto copy = std::make_unique<MPI_Comm>();
  MPI_Request request = MPI_REQUEST_NULL;
  require_success(MPI_Comm_idup(comm, copy.get(), &request), "MPI_Comm_idup");
  const auto deadline = std::chrono::steady_clock::now() + timeout;
  while (!is_complete(request)) {
    if (std::chrono::steady_clock::now() > deadline) {
      [[maybe_unused]] const MPI_Comm* abandoned = copy.release();
      throw RankLostError("not every rank of the communicator started a session in time", {}, -1);
    }
    std::this_thread::yield();
  }
  return *copy;
}

bool has_been_initialised() {
  int is_initialised = 0;
  MPI_Initialized(&is_initialised);
  return is_initialised != 0;
}

class Session final : public MpiSession {
 public:
  Session(MPI_Comm comm, const MpiOptions& options, bool finalises)
      : job_(std::make_shared<Job>(duplicate(comm, options.timeout), options)),
        world_(make_world_communicator(job_, 0, nullptr)),
        finalises_(finalises) {}

  ~Session() override {
    try {
      if (std::uncaught_exceptions() > exceptions_at_start_) fail("an exception ended its session");
      job_->close();
      if (finalises_) MPI_Finalize();
    } catch (const std::exception& error) {
      std::fprintf(stderr, "rank %d: %s\n", job_->rank(), error.what());
      MPI_Abort(MPI_COMM_WORLD, 1);
    }
  }

  Communicator& world() override { return *world_; }
  std::int64_t matched_collectives() const override { return job_->matched_collectives; }
  void fail(const std::string& cause) override {
    job_->fail(std::make_exception_ptr(std::runtime_error(cause)));
  }
  bool has_failed() override { return job_->has_failed(); }
  void mark_failure_reported() override { job_->is_failure_reported = true; }

  std::unique_ptr<Communicator> world_over(std::shared_ptr<GpuTransport> transport) override {
    return make_world_communicator(job_, ++transport_count_, std::move(transport));
  }

  void await_all(const std::string& description, const std::function<bool()>& is_done) override {
    std::vector<Rank> everyone(job_->size());
    std::iota(everyone.begin(), everyone.end(), 0);
    std::vector<Rank> peers = everyone;
    // Alone, a rank can only be waiting for itself.
    if (peers.size() > 1) std::erase(peers, job_->rank());
    job_->await_condition({.world_ranks = everyone, .description = description}, peers, is_done);
  }

 private:
  std::shared_ptr<Job> job_;
  std::unique_ptr<Communicator> world_;
  bool finalises_;
  std::uint64_t transport_count_ = 0;
  int exceptions_at_start_ = std::uncaught_exceptions();
};

}  // namespace
}  // namespace mpi

void require_mpi() {}

std::unique_ptr<MpiSession> start_mpi(const MpiOptions& options) {
  mpi::validate_options(options);
  if (mpi::has_been_initialised()) {
    throw InvariantError("MPI can be initialised only once in a process; use attach_mpi");
  }
  int thread_level = 0;
  mpi::require_success(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &thread_level),
                       "MPI_Init_thread");
  int size = 0;
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  try {
    require_launchers_size(size);
  } catch (const EnvironmentError&) {
    MPI_Finalize();
    throw;
  }
  mpi::put_off_termination();
  return std::make_unique<mpi::Session>(MPI_COMM_WORLD, options, true);
}

std::unique_ptr<MpiSession> attach_mpi(MPI_Comm comm, const MpiOptions& options) {
  mpi::validate_options(options);
  if (!mpi::has_been_initialised()) {
    throw InvariantError("attach_mpi needs MPI to be initialised; start_mpi does that itself");
  }
  int is_inter = 0;
  if (comm != MPI_COMM_NULL) MPI_Comm_test_inter(comm, &is_inter);
  if (comm == MPI_COMM_NULL || is_inter != 0) {
    throw InputError(is_inter != 0 ? "attach_mpi was given an intercommunicator"
                                   : "attach_mpi was given MPI_COMM_NULL",
                     "Call it on the members of one group, with that group's communicator.");
  }
  return std::make_unique<mpi::Session>(comm, options, false);
}

}  // namespace shardsim
