#include "shardsim/comm/mpi/job.h"

#include <fmt/core.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <iterator>
#include <numeric>
#include <set>

#include "shardsim/comm/matching.h"

namespace shardsim::mpi {
namespace {

std::set<Rank> with_those_they_await(const std::vector<Rank>& missing,
                                     const std::vector<PeerStatus>& statuses) {
  std::set<Rank> reached;
  for (std::vector<Rank> pending = missing; !pending.empty();) {
    const Rank rank = pending.back();
    pending.pop_back();
    if (!reached.insert(rank).second) continue;
    for (const auto& [group, wait] : statuses[rank].waits) {
      pending.insert(pending.end(), wait.missing.begin(), wait.missing.end());
    }
  }
  return reached;
}

std::string whereabouts_of(const PeerStatus& peer) {
  if (!peer.waits.empty()) {
    const PeerStatus::Wait& wait = peer.waits.begin()->second;
    return fmt::format("waiting in {} for {}", wait.collective, describe_ranks(wait.missing));
  }
  if (peer.last_collective.empty()) {
    return peer.has_finished ? "finished before any collective" : "not seen in any collective";
  }
  return (peer.has_finished ? "finished after " : "last seen in ") + peer.last_collective;
}

}  // namespace

RankLostError explain_absence(const Rendezvous& rendezvous, const std::vector<Rank>& missing,
                              const std::vector<PeerStatus>& statuses,
                              const std::string& what_happened) {
  std::vector<Rank> lost;
  std::map<std::string, std::vector<Rank>> by_whereabouts;
  for (const Rank rank : with_those_they_await(missing, statuses)) {
    if (statuses[rank].waits.empty()) lost.push_back(rank);
    by_whereabouts[whereabouts_of(statuses[rank])].push_back(rank);
  }
  std::vector<Rank> waiting;
  std::ranges::set_difference(rendezvous.world_ranks, missing, std::back_inserter(waiting));
  const std::string headline = lost.empty()
                                   ? "ranks wait for each other"
                                   : fmt::format("{} {}", describe_ranks(lost), what_happened);
  return {
      headline + "\n" + describe_waiting(waiting, rendezvous.description, missing, by_whereabouts),
      lost.empty() ? missing : lost, rendezvous.step};
}

std::atomic<bool> is_job_ending = false;

namespace {

using std::chrono::microseconds;
using std::chrono::milliseconds;

// The least MPI_TAG_UB that the standard allows.
constexpr int kHighestTag = 32767;
// Launchers allow about a second between SIGTERM and SIGKILL.
constexpr milliseconds kPatienceWhenEnding{200};
constexpr milliseconds kTimeToSpeak{2000};
constexpr milliseconds kSpinning{2};
constexpr microseconds kNap{100};

std::vector<Rank> distinct(std::vector<Rank> ranks) {
  std::ranges::sort(ranks);
  ranks.erase(std::unique(ranks.begin(), ranks.end()), ranks.end());
  return ranks;
}

}  // namespace

Job::Job(MPI_Comm comm, const MpiOptions& options)
    : comm_(comm), options_(options), mailbox_(comm) {
  int size = 0;
  int thread_level = 0;
  require_success(MPI_Comm_set_errhandler(comm, MPI_ERRORS_RETURN), "MPI_Comm_set_errhandler");
  require_success(MPI_Comm_rank(comm, &rank_), "MPI_Comm_rank");
  require_success(MPI_Comm_size(comm, &size), "MPI_Comm_size");
  require_success(MPI_Query_thread(&thread_level), "MPI_Query_thread");
  if (thread_level < MPI_THREAD_MULTIPLE) only_thread_ = std::this_thread::get_id();
  statuses_.resize(size);
}

int Job::new_payload_tag() {
  const std::lock_guard lock(mutex_);
  return payload_tag_ = payload_tag_ % kHighestTag + 1;
}

bool Job::may_call_mpi() const {
  return only_thread_ == std::thread::id() || only_thread_ == std::this_thread::get_id();
}

void Job::require_usable() const {
  if (is_closed_) throw InvariantError("a collective ran after its MPI session had ended");
  if (failure_) std::rethrow_exception(failure_);
  if (!may_call_mpi()) {
    throw EnvironmentError(
        "a collective ran on a stream's thread, but MPI was initialised for one thread\n"
        "  ask MPI_Init_thread for MPI_THREAD_MULTIPLE, or use inline streams");
  }
}

std::vector<ControlMessage> Job::swap_messages(
    const Rendezvous& rendezvous, const std::function<void(Rank, ControlMessage&)>& write) {
  std::unique_lock lock(mutex_);
  require_usable();
  for (Rank member = 0; member < count_of(rendezvous.world_ranks); ++member) {
    ControlMessage control;
    control.put(Topic::Collective).put(rendezvous.group_key).put_list(rendezvous.description);
    write(member, control);
    const Rank peer = rendezvous.world_ranks[member];
    peer == rank_ ? read(peer, std::move(control)) : mailbox_.send(peer, std::move(control));
  }
  lock.unlock();

  // A control message moves only while its sender calls MPI, so this rank stays until its own have
  // left.
  await(rendezvous, Phase::ControlMessages, [&] {
    std::vector<Rank> missing;
    for (const Rank peer : rendezvous.world_ranks) {
      if (!inboxes_.contains({rendezvous.group_key, peer}) || mailbox_.is_sending_to(peer)) {
        missing.push_back(peer);
      }
    }
    return missing;
  });

  lock.lock();
  std::vector<ControlMessage> controls;
  for (const Rank peer : rendezvous.world_ranks) {
    const auto inbox = inboxes_.find({rendezvous.group_key, peer});
    controls.push_back(std::move(inbox->second.front()));
    inbox->second.pop_front();
    if (inbox->second.empty()) inboxes_.erase(inbox);
  }
  return controls;
}

void Job::await_payload(const Rendezvous& rendezvous, std::span<MPI_Request> requests,
                        std::span<const Rank> peers) {
  try {
    await(rendezvous, Phase::Payload, [&] {
      std::vector<Rank> missing;
      for (std::size_t i = 0; i < requests.size(); ++i) {
        if (!is_complete(requests[i])) missing.push_back(peers[i]);
      }
      return missing;
    });
  } catch (const std::exception&) {
    fail(std::current_exception());
    // MPI cannot be made to let go of the buffers, so it must never make progress again.
    const std::lock_guard lock(mutex_);
    has_abandoned_payload_ = true;
    throw;
  }
}

void Job::await_condition(const Rendezvous& rendezvous, std::span<const Rank> peers,
                          const std::function<bool()>& is_done) {
  try {
    await(rendezvous, Phase::Condition, [&] {
      return is_done() ? std::vector<Rank>() : std::vector<Rank>(peers.begin(), peers.end());
    });
  } catch (const std::exception&) {
    // The peers should hear the cause before they notice its effects.
    fail(std::current_exception());
    throw;
  }
}

void Job::await(const Rendezvous& rendezvous, Phase phase, const FindMissing& find_missing) {
  std::size_t fewest_missing = SIZE_MAX;
  Clock::time_point progress_time;
  Clock::time_point last_look = Clock::now();
  bool has_told = false;
  bool has_seen_ending = false;
  while (true) {
    std::unique_lock lock(mutex_);
    if (is_closed_ || has_abandoned_payload_) require_usable();
    poll();
    const std::vector<Rank> missing = find_missing();
    const bool has_progressed = missing.size() < fewest_missing;
    if (has_progressed && std::exchange(has_told, false)) tell_waiting(rendezvous, {});
    if (missing.empty()) return;
    if (phase == Phase::Condition) require_usable();
    require_coming(rendezvous, phase, missing);

    // Time for which this process was itself stopped is not its peers' fault.
    const Clock::time_point now = Clock::now();
    const bool was_stopped = now - std::exchange(last_look, now) > options_.timeout / 2;
    if (has_progressed || was_stopped || (is_job_ending && !std::exchange(has_seen_ending, true))) {
      fewest_missing = missing.size();
      progress_time = now;
    }
    const auto idle = now - progress_time;
    const milliseconds patience = has_seen_ending ? kPatienceWhenEnding : options_.timeout;
    if (idle > patience) give_up(rendezvous, distinct(missing));
    // Whoever waits for this rank then knows that it is not the one at fault.
    if (idle > patience / 4 && !std::exchange(has_told, true)) {
      tell_waiting(rendezvous, distinct(missing));
    }
    lock.unlock();
    // A payload moves only while both ends poll, so that is no time to sleep.
    const bool should_nap = phase != Phase::Payload && idle > kSpinning;
    should_nap ? std::this_thread::sleep_for(kNap) : std::this_thread::yield();
  }
}

// A failure elsewhere does not end a wait: only the news that a message will never come does. So
// once one member has all its messages, all get theirs, and none is left alone with a payload.
void Job::require_coming(const Rendezvous& rendezvous, Phase phase,
                         std::vector<Rank> missing) const {
  std::erase_if(missing, [&](Rank rank) {
    const PeerStatus& peer = statuses_[rank];
    const bool owes_message =
        phase == Phase::ControlMessages && !inboxes_.contains({rendezvous.group_key, rank});
    return !peer.is_lost && !(owes_message && (peer.has_failed || peer.has_finished));
  });
  if (missing.empty()) return;
  require_usable();
  throw RankStalledError(explain_absence(rendezvous, missing, statuses_, "finished too early"));
}

void Job::give_up(const Rendezvous& rendezvous, const std::vector<Rank>& missing) const {
  require_usable();
  const double seconds = std::chrono::duration<double>(options_.timeout).count();
  if (is_job_ending) {
    throw explain_absence(rendezvous, missing, statuses_,
                          "died, or had stopped answering when the launcher ended the job");
  }
  throw RankStalledError(explain_absence(rendezvous, missing, statuses_,
                                         fmt::format("did not answer within {} s", seconds)));
}

void Job::poll() {
  mailbox_.poll([this](Rank from, ControlMessage control) { read(from, std::move(control)); });
}

void Job::read(Rank from, ControlMessage control) {
  PeerStatus& peer = statuses_[from];
  const auto topic = control.get<Topic>();
  if (topic == Topic::Goodbye) {
    peer = {.last_collective = control.get_list<std::string>(), .has_finished = true};
  } else if (topic == Topic::Collective) {
    const auto group_key = control.get<std::uint64_t>();
    peer.last_collective = control.get_list<std::string>();
    inboxes_[{group_key, from}].push_back(std::move(control));
  } else if (topic == Topic::Waiting) {
    const auto group_key = control.get<std::uint64_t>();
    peer.waits[group_key] = {control.get_list<std::string>(),
                             control.get_list<std::vector<Rank>>()};
    if (peer.waits[group_key].missing.empty()) peer.waits.erase(group_key);
  } else {
    peer.has_failed = true;
    if (!failure_) read_failure(topic, std::move(control));
  }
}

void Job::read_failure(Topic topic, ControlMessage control) {
  failure_message_ = control.get_list<std::string>();
  const auto ranks = control.get_list<std::vector<Rank>>();
  const auto step = control.get<std::int64_t>();
  const bool is_stall = control.get<bool>();
  if (topic == Topic::Mismatch) {
    failure_ = std::make_exception_ptr(
        CollectiveMismatchError(failure_message_, ranks, step, control.get_list<std::string>()));
  } else {
    const RankLostError loss(failure_message_, ranks, step);
    failure_ =
        is_stall ? std::make_exception_ptr(RankStalledError(loss)) : std::make_exception_ptr(loss);
  }
  if (topic == Topic::Loss) {
    for (const Rank rank : ranks) statuses_[rank].is_lost = statuses_[rank].waits.empty();
  }
  // Passing it on says that this rank joins nothing more. Failing that, its goodbye does.
  if (statuses_[rank_].has_finished || !may_call_mpi()) return;
  for (Rank peer = 0; peer < size(); ++peer) {
    if (peer != rank_) mailbox_.send(peer, control);
  }
}

void Job::tell_all(const ControlMessage& control) {
  for (Rank peer = 0; peer < size(); ++peer) {
    peer == rank_ ? read(peer, control) : mailbox_.send(peer, control);
  }
}

void Job::tell_waiting(const Rendezvous& rendezvous, const std::vector<Rank>& missing) {
  if (failure_) return;
  tell_all(ControlMessage()
               .put(Topic::Waiting)
               .put(rendezvous.group_key)
               .put_list(rendezvous.description)
               .put_list(missing));
}

void Job::fail(const std::exception_ptr& error) {
  const std::lock_guard lock(mutex_);
  if (failure_ || is_closed_) return;
  ControlMessage control;
  const auto write = [&](Topic topic, std::string_view message, const std::vector<Rank>& ranks,
                         std::int64_t step, bool is_stall = false) -> ControlMessage& {
    return control.put(topic).put_list(message).put_list(ranks).put(step).put(is_stall);
  };
  try {
    std::rethrow_exception(error);
  } catch (const CollectiveMismatchError& mismatch) {
    write(Topic::Mismatch, mismatch.what(), mismatch.ranks(), mismatch.step())
        .put_list(mismatch.table());
  } catch (const RankLostError& loss) {
    // Ranks that finished early still take part in the end of the job, so they are not given up.
    const bool are_silent =
        std::ranges::none_of(loss.ranks(), [&](Rank peer) { return statuses_[peer].has_finished; });
    write(are_silent ? Topic::Loss : Topic::Error, loss.what(), loss.ranks(), loss.step(),
          dynamic_cast<const RankStalledError*>(&loss) != nullptr);
  } catch (const EnvironmentError& lack) {
    write(Topic::Error, fmt::format("rank {}: {}{}", rank_, kLackingWords, lack.what()), {rank_},
          -1);
  } catch (const std::exception& other) {
    write(Topic::Error, fmt::format("rank {}: {}", rank_, other.what()), {rank_}, -1);
  }
  read(rank_, std::move(control));
}

bool Job::has_failed() {
  const std::lock_guard lock(mutex_);
  return failure_ != nullptr;
}

std::vector<Rank> Job::await_goodbyes() {
  const Clock::time_point start = Clock::now();
  while (true) {
    poll();
    std::vector<Rank> missing;
    for (Rank peer = 0; peer < size(); ++peer) {
      if (!statuses_[peer].has_finished || mailbox_.is_sending_to(peer)) missing.push_back(peer);
    }
    const milliseconds patience = is_job_ending ? kPatienceWhenEnding : options_.timeout;
    const bool is_hopeless =
        std::ranges::all_of(missing, [&](Rank peer) { return statuses_[peer].is_lost; });
    if (is_hopeless || Clock::now() - start > patience) return missing;
    std::this_thread::sleep_for(kNap);
  }
}

void Job::close() {
  const std::lock_guard lock(mutex_);
  if (has_abandoned_payload_) abort_job({});
  // The others are aborting the job, and Open MPI's launcher can hang if a rank then finalises.
  if (statuses_[rank_].is_lost) {
    std::fflush(nullptr);
    std::this_thread::sleep_for(kTimeToSpeak);
    std::_Exit(1);
  }
  tell_all(ControlMessage().put(Topic::Goodbye).put_list(statuses_[rank_].last_collective));
  const std::vector<Rank> missing = await_goodbyes();
  if (!missing.empty()) abort_job(missing);
  is_closed_ = true;
  require_success(MPI_Comm_free(&comm_), "MPI_Comm_free");
}

void Job::abort_job(const std::vector<Rank>& missing) {
  if (!failure_) {
    std::vector<Rank> everyone(size());
    std::iota(everyone.begin(), everyone.end(), 0);
    const Rendezvous end{.world_ranks = everyone, .description = "the end of the session"};
    failure_message_ = explain_absence(end, missing, statuses_, "did not finish in time").what();
  }
  // The lowest rank that is left speaks for all. Each of the others leaves those below it time to,
  // and speaks after all only if none is known to have heard and nobody has ended the job.
  const std::span<const PeerStatus> lower(statuses_.data(), rank_);
  const std::int64_t turn = rank_ - std::ranges::count(lower, true, &PeerStatus::is_lost);
  std::this_thread::sleep_for(kTimeToSpeak * turn);
  const bool has_another_heard = std::ranges::any_of(lower, [](const PeerStatus& peer) {
    return !peer.is_lost && (peer.has_finished || peer.has_failed);
  });
  if (!is_failure_reported && (turn == 0 || !(has_another_heard || is_job_ending))) {
    std::fputs((failure_message_ + "\n").c_str(), stderr);
  }
  std::fflush(nullptr);
  MPI_Abort(comm_, 1);
  std::_Exit(1);
}

}  // namespace shardsim::mpi
