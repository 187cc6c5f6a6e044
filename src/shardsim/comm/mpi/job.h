#pragma once

#include <mpi.h>

#include <atomic>
#include <chrono>
#include <cstdint>
#include <exception>
#include <map>
#include <mutex>
#include <span>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "shardsim/comm/communicator.h"
#include "shardsim/comm/mpi/mailbox.h"
#include "shardsim/comm/mpi_session.h"

namespace shardsim::mpi {

/// One collective, as a member that waits in it knows it.
struct Rendezvous {
  std::uint64_t group_key = 0;  ///< The same on all members of a group, and on no other group.
  std::span<const Rank> world_ranks;
  std::string description;
  std::int64_t step = -1;
};

/// What this rank has heard of another.
struct PeerStatus {
  struct Wait {
    std::string collective;
    std::vector<Rank> missing;
  };

  std::string last_collective;
  std::map<std::uint64_t, Wait> waits;  ///< By group: where it says that it has long been waiting.
  bool has_failed = false;  ///< It knows that the job has failed, and joins nothing more.
  bool has_finished = false;
  bool is_lost = false;  ///< Some rank has given up waiting for it.
};

/// Why `missing` (ascending) do not come. A rank that waits for others itself passes the blame on
/// to them. `what_happened` follows the lost ranks' numbers, and `statuses` is by world rank.
[[nodiscard]] RankLostError explain_absence(const Rendezvous& rendezvous,
                                            const std::vector<Rank>& missing,
                                            const std::vector<PeerStatus>& statuses,
                                            const std::string& what_happened);

/// Set from a signal handler. Waits then give up soon, while there is time to say for whom.
extern std::atomic<bool> is_job_ending;

/// One rank's line to all others, which all its groups and threads share. MPI's own collectives and
/// sub-communicators are not used: they block without a deadline, and cannot say who is missing.
/// Ranks are numbered in the world. Every member is thread-safe.
class Job {
 public:
  /// Takes over `comm`.
  Job(MPI_Comm comm, const MpiOptions& options);

  [[nodiscard]] MPI_Comm comm() const { return comm_; }
  [[nodiscard]] Rank rank() const { return rank_; }
  [[nodiscard]] std::int32_t size() const { return static_cast<std::int32_t>(statuses_.size()); }
  [[nodiscard]] const MpiOptions& options() const { return options_; }
  /// A tag for the payloads that this rank sends in a new group.
  [[nodiscard]] int new_payload_tag();

  /// Sends each member, this rank too, what `write` puts in its message, and returns theirs.
  [[nodiscard]] std::vector<ControlMessage> swap_messages(
      const Rendezvous& rendezvous, const std::function<void(Rank, ControlMessage&)>& write);
  /// Returns when all the requests are complete. `peers` has the other end of each.
  void await_payload(const Rendezvous& rendezvous, std::span<MPI_Request> requests,
                     std::span<const Rank> peers);
  /// Polls `is_done`, which depends on `peers`. Unlike MPI's, such work can be given up, so a
  /// failure anywhere ends the wait.
  void await_condition(const Rendezvous& rendezvous, std::span<const Rank> peers,
                       const std::function<bool()>& is_done);

  /// Makes every collective of every rank throw `error`, unless the job has failed already.
  void fail(const std::exception_ptr& error);
  [[nodiscard]] bool has_failed();
  /// Waits until all ranks have called it, and frees the communicator; or aborts the job.
  void close();

  std::atomic<std::int64_t> matched_collectives = 0;
  std::atomic<bool> is_failure_reported = false;

  /// Held while a transfer starts. Open MPI passes its buffers between threads by atomics that
  /// ThreadSanitizer cannot see, so only this lock shows it that the calls are ordered.
  [[nodiscard]] std::unique_lock<std::mutex> lock_mpi() { return std::unique_lock(mutex_); }

 private:
  enum class Topic : std::uint8_t { Collective, Waiting, Mismatch, Loss, Error, Goodbye };
  enum class Phase : std::uint8_t { ControlMessages, Payload, Condition };
  using Clock = std::chrono::steady_clock;
  /// Lists a peer for each thing that is still awaited of it.
  using FindMissing = std::function<std::vector<Rank>()>;

  void await(const Rendezvous& rendezvous, Phase phase, const FindMissing& find_missing);
  [[nodiscard]] std::vector<Rank> await_goodbyes();

  [[nodiscard]] bool may_call_mpi() const;

  // These require the lock.
  void require_usable() const;
  void poll();
  void read(Rank from, ControlMessage control);
  void read_failure(Topic topic, ControlMessage control);
  void tell_all(const ControlMessage& control);
  void tell_waiting(const Rendezvous& rendezvous, const std::vector<Rank>& missing);
  void require_coming(const Rendezvous& rendezvous, Phase phase, std::vector<Rank> missing) const;
  [[noreturn]] void give_up(const Rendezvous& rendezvous, const std::vector<Rank>& missing) const;
  [[noreturn]] void abort_job(const std::vector<Rank>& missing);

  MPI_Comm comm_;
  MpiOptions options_;
  Rank rank_ = 0;
  std::thread::id only_thread_;  ///< Unless MPI allows any.
  std::mutex mutex_;
  Mailbox mailbox_;
  std::map<std::pair<std::uint64_t, Rank>, std::deque<ControlMessage>> inboxes_;
  std::vector<PeerStatus> statuses_;
  int payload_tag_ = 0;
  std::exception_ptr failure_;
  std::string failure_message_;
  bool has_abandoned_payload_ = false;
  bool is_closed_ = false;
};

/// The communicator of all the job's ranks. Each has its own `key`, and `transport` may be null.
[[nodiscard]] std::unique_ptr<Communicator> make_world_communicator(
    std::shared_ptr<Job> job, std::uint64_t key, std::shared_ptr<GpuTransport> transport);

}  // namespace shardsim::mpi
