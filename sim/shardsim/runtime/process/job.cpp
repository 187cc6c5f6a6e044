#include "shardsim/runtime/process/job.h"

#include <fmt/format.h>
#include <poll.h>

#include <algorithm>
#include <chrono>
#include <filesystem>
#include <fstream>
#include <list>

#include "shardsim/core/hash.h"
#include "shardsim/core/text.h"
#include "shardsim/os/machine_limits.h"
#include "shardsim/runtime/process/claims.h"
#include "shardsim/runtime/process/diagnosis.h"
#include "shardsim/runtime/process/key_store.h"

namespace shardsim::sim::runtime {
namespace {

constexpr int kPollMilliseconds = 10;
constexpr double kHeartbeatSeconds = 0.2;
// A rank that is asleep for this long waits for something that we do not see. Once one has, others
// are likely to, and get less.
constexpr double kFirstPatienceSeconds = 1;
constexpr double kLaterPatienceSeconds = 0.03;
constexpr double kMostTurnSeconds = 30;
// After a failure the other ranks go on for a while, so that the finding names all who share it.
constexpr double kMostSecondsAfterFailure = 5;
constexpr double kIdleThreadSeconds = 5;
// Sleeps are ordered on a clock of their own, on which a poll takes this long.
constexpr double kPollSeconds = 0.001;
constexpr std::int64_t kRequestsPerWakeUp = 1024;

/// Whether none of its threads is running or waiting for a disk.
bool is_asleep(pid_t pid) {
  std::error_code gone;
  for (std::filesystem::directory_iterator task(fmt::format("/proc/{}/task", pid), gone), end;
       !gone && task != end; task.increment(gone)) {
    std::string status;
    std::getline(std::ifstream(task->path() / "stat"), status);
    const std::size_t name_end = status.rfind(") ");
    if (name_end != std::string::npos && status.find_first_of("RD", name_end) == name_end + 2) {
      return false;
    }
  }
  return true;
}

class Job;
class ProcessHost;

struct Answer {
  Json header;
  std::vector<std::string_view> payload;
  std::vector<std::shared_ptr<Operation>> owners;
};

/// One thread of one process.
struct Connection {
  std::unique_ptr<Channel> channel;
  Json request;                 ///< Null unless it waits for an answer.
  ProcessHost* host = nullptr;  ///< Of its latest request.
  bool is_script = false;

  [[nodiscard]] bool asks(std::string_view type) const {
    return !request.is_null() && request.at("type").get_ref<const std::string&>() == type;
  }
};

class ProcessHost final : public Host {
 public:
  ProcessHost(RunState& run, Rank rank, Job& job, Connection& connection)
      : Host(run, rank), main(connection), job_(job) {
    known.place.rank = rank;
  }

  void step() override;
  using Host::finish;

  [[nodiscard]] bool is_running() const { return status() == Status::Running && !has_stopped; }

  struct Issued {
    std::shared_ptr<Operation> operation;
    const Connection* issuer;
  };

  Connection& main;  ///< The thread whose turns are scheduled. Others are answered at once.
  RankStatus known;
  std::map<std::int64_t, Issued> undelivered;
  bool is_scheduled = true;
  /// Made as it became ready, so that sending it early changes nothing.
  std::optional<Answer> unsent;
  bool is_ahead = false;    ///< It has its answer, and its turn has yet to come.
  bool has_spoken = false;  ///< While ahead, it has come to its next request.
  bool has_stopped = false;
  bool has_busy_threads = false;
  bool is_away = false;             ///< It gave way without a request, and runs on by itself.
  std::optional<double> wake_time;  ///< It sleeps, polls or is away.

 private:
  Job& job_;
};

class Job {
 public:
  Job(Listener& listener, const JobOptions& options)
      : listener_(listener), options_(options), pids_(options.pids) {}

  JobReport run() {
    while (!report_.runtime.failure && !report_.unanswered && assemble()) simulate_world();
    claims_.close(report_);
    return std::move(report_);
  }

  void take_turn(ProcessHost& host) {
    host.is_scheduled = host.is_ahead = host.has_spoken = false;
    if (host.unsent) send_unsent(host);
    if (host.main.asks("end") && can_answer(host.main)) {
      answer(host.main);
      return end_rank(host);
    }
    const auto is_in_turn = [&] { return host.main.request.is_null() && !host.is_scheduled; };
    const double start = seconds_;
    double last_awake = start;
    while (host.is_running() && is_in_turn() && !run_->is_ending()) {
      has_side_request_ = false;
      if (!listen() && !is_asleep(host.main.channel->pid())) last_awake = seconds_;
      const bool is_blocked = seconds_ - last_awake > patience_seconds_;
      const bool is_long =
          seconds_ - start > std::min(kMostTurnSeconds, options_.timeout_seconds / 4);
      if (is_in_turn() && (host.is_away || has_side_request_ || is_blocked || is_long)) {
        if (is_blocked) patience_seconds_ = kLaterPatienceSeconds;
        host.is_away = true;
        host.wake_time = virtual_seconds_ + kPollMilliseconds * 1e-3;
        return;
      }
    }
  }

 private:
  /// Waits until all ranks of a world have joined. False if there will be no further world.
  bool assemble() {
    double next_question = seconds_;
    while (stops_.empty()) {
      std::map<Rank, Connection*> joined;
      for (Connection& connection : connections_) {
        if (!connection.asks("join")) continue;
        const auto [entry, is_new] = joined.emplace(connection.request.at("rank"), &connection);
        if (!require_one_world(*joined.begin()->second, *joined.rbegin()->second, false) ||
            !require_one_world(*entry->second, connection, !is_new)) {
          return false;
        }
      }
      const Rank size =
          joined.empty() ? -1 : joined.begin()->second->request.at("world_size").get<Rank>();
      if (size > 0) report_.world_size = size;
      if (count_of(joined) == size && joined.rbegin()->first == size - 1) {
        joined_ = std::move(joined);
        return true;
      }
      if (joined.empty() && (options_.spawns ? has_script_ended_ : !report_.pids.empty()))
        return false;
      if (options_.spawns && !joined.empty() && seconds_ >= next_question) {
        next_question = seconds_ + 2 * kHeartbeatSeconds;
        if (has_script_ended_ || has_started_all(joined)) return fail_to_assemble(joined, size);
      }
      if (seconds_ - last_progress_ > options_.timeout_seconds) {
        report_.runtime.failure =
            explain_timeout(options_.timeout_seconds, {place_now(options_.pids[0], -1)}, nullptr);
        return false;
      }
      listen();
    }
    report_.runtime.failure = failure_of_stops();
    return false;
  }

  bool require_one_world(const Connection& a, const Connection& b, bool share_a_rank) {
    if (!share_a_rank && a.request.at("world_size") == b.request.at("world_size")) return true;
    report_.runtime.failure = explain_rival_joins(a.request, b.request);
    return false;
  }

  bool has_started_all(const std::map<Rank, Connection*>& joined) const {
    const Json pids =
        array_of(joined, [](const auto& each) { return each.second->channel->pid(); });
    return options_.ask_parent({{"type", "has_started_all"}, {"pids", pids}}).at("has");
  }

  bool fail_to_assemble(const std::map<Rank, Connection*>& joined, Rank size) {
    std::vector<SourcePlace> places;
    places.reserve(joined.size());
    for (const auto& [rank, connection] : joined)
      places.push_back(read_place(connection->request.at("place"), rank));
    report_.runtime.failure = explain_missing_ranks(std::move(places), size);
    return false;
  }

  void simulate_world() {
    const auto size = static_cast<Rank>(joined_.size());
    report_.pids.resize(std::max(report_.pids.size(), joined_.size()));
    ++world_count_;
    const auto make_host = [&](RunState& run, Group& /*world*/, Rank rank) {
      run_ = &run;
      if (!board_) board_.emplace(run, [this](Rank each) { wake(hosts_[each]); });
      Connection& connection = *joined_.at(rank);
      auto host = std::make_unique<ProcessHost>(run, rank, *this, connection);
      connection.host = hosts_.emplace_back(host.get());
      const pid_t pid = connection.channel->pid();
      if (std::ranges::count(report_.pids[rank], pid) == 0) report_.pids[rank].push_back(pid);
      if (std::ranges::count(pids_, pid) == 0) pids_.push_back(pid);
      host->unsent = answer_to(connection);
      return host;
    };
    RuntimeReport world = simulate_hosts({.world = {size, size},
                                          .schedule_seed = options_.schedule_seed,
                                          .record_timeline = options_.record_timeline},
                                         make_host, [this] { on_standstill(); });
    hosts_.clear();
    run_ = nullptr;
    for (Connection& connection : connections_) connection.host = nullptr;
    if (world.failure && world.failure->error) std::rethrow_exception(world.failure->error);
    if (std::string crossed = board_->crossed_calls(); !crossed.empty() && !world.failure) {
      report_.warnings.push_back({"crossed-calls", std::move(crossed)});
    }
    board_.reset();
    world.finished_ranks += report_.runtime.finished_ranks;
    world.matched_collectives += report_.runtime.matched_collectives;
    world.schedule_fingerprint += report_.runtime.schedule_fingerprint;
    report_.runtime = std::move(world);
  }

  /// Nobody is ready to move.
  void on_standstill() {
    if (wake_first_sleeper() || await_busy_threads()) return;
    if (!failed_at_ && expire_a_wait()) return;
    conclude();
  }

  bool wake_first_sleeper() {
    ProcessHost* first = nullptr;
    for (ProcessHost* host : hosts_) {
      if (host->wake_time && (first == nullptr || host->wake_time < first->wake_time)) first = host;
    }
    // After a failure, a rank that polls would only delay the report.
    if (first == nullptr || (failed_at_ && seconds_ - *failed_at_ > kHeartbeatSeconds))
      return false;
    virtual_seconds_ = *first->wake_time;
    schedule(*first);
    return true;
  }

  bool await_busy_threads() {
    const auto is_busy = [](const ProcessHost* h) {
      return h->is_running() && h->has_busy_threads;
    };
    const auto is_awake = [&](const ProcessHost* host) {
      return is_busy(host) && !is_asleep(host->main.channel->pid());
    };
    const double patience = std::min(kIdleThreadSeconds, options_.timeout_seconds / 2);
    for (double idle = 0; idle < patience && !failed_at_ && std::ranges::any_of(hosts_, is_busy);) {
      const double start = seconds_;
      listen();
      if (run_->scheduler.ready_count() > 0 || run_->is_ending()) return true;
      if (!std::ranges::any_of(hosts_, is_awake)) idle += seconds_ - start;
    }
    return false;
  }

  bool expire_a_wait() {
    for (Connection& connection : connections_) {
      if (!connection.asks("read") || !connection.request.value("expires", false)) continue;
      connection.request["blocks"] = false;
      offer_answer(connection);
      return true;
    }
    return false;
  }

  void conclude() {
    std::optional<RuntimeFailure> failure;
    if (stops_.empty()) {
      std::vector<RankStatus> ranks;
      ranks.reserve(hosts_.size());
      for (const ProcessHost* host : hosts_) ranks.push_back(host->known);
      failure = explain_standstill(*board_, ranks, stops_);
    }
    if (!stops_.empty()) failure = failure_of_stops();
    board_->record_unfinished();
    if (failure) run_->fail(std::move(*failure));
    run_->report.stopped = report_.unanswered.has_value();
  }

  /// Nothing if the first stop leaves a question open instead.
  std::optional<RuntimeFailure> failure_of_stops() {
    RuntimeFailure failure = explain_stops(stops_);
    if (stops_[0].unchecked.empty()) return failure;
    report_.unanswered = {stops_[0].unchecked, std::move(failure.message)};
    return std::nullopt;
  }

  SourcePlace place_now(pid_t pid, Rank rank) const {
    return read_place(options_.ask_parent({{"type", "place"}, {"pid", pid}}), rank);
  }

  void fail_as_timed_out() {
    std::vector<SourcePlace> stuck;
    for (const ProcessHost* host : hosts_) {
      if (!host->is_running() || host->unsent || host->has_spoken) continue;
      if (host->main.request.is_null()) {
        stuck.push_back(place_now(host->main.channel->pid(), host->rank()));
      } else if (is_idle(host->main)) {
        stuck.push_back(host->known.place);
      }
    }
    if (stuck.empty()) return conclude();
    board_->record_unfinished();
    run_->fail(explain_timeout(options_.timeout_seconds, std::move(stuck), &*board_));
  }

  void fill_spare_cores() {
    std::int64_t spare =
        core_count_ - 1 - std::ranges::count_if(hosts_, [](const ProcessHost* host) {
          return host->is_ahead && !host->has_spoken;
        });
    for (ProcessHost* host : hosts_) {
      if (!host->unsent || spare-- <= 0) continue;
      send_unsent(*host);
      host->is_ahead = true;
    }
  }

  static void send_unsent(ProcessHost& host) {
    if (const std::optional<Answer> made = std::exchange(host.unsent, std::nullopt)) {
      host.main.channel->send(made->header, made->payload);
    }
  }

  /// Takes the requests that come within a moment, and keeps the time. False if none came.
  bool listen() {
    fill_spare_cores();
    std::vector<pollfd> events = {{listener_.descriptor(), POLLIN, 0}};
    const auto is_ahead = [](const Connection& each) {
      return each.host != nullptr && each.host->is_ahead && &each.host->main == &each;
    };
    for (const Connection& each : connections_) {
      const bool is_known = is_ahead(each) && each.host->has_spoken;
      events.push_back({is_known ? -1 : each.channel->descriptor(), POLLIN, 0});
    }
    const bool has_events = ::poll(events.data(), events.size(), kPollMilliseconds) > 0;
    auto connection = connections_.begin();
    for (const pollfd& event : std::span(events).subspan(1)) {
      if (event.revents != 0 && is_ahead(*connection)) {
        connection->host->has_spoken = true;
      } else if (event.revents != 0) {
        receive(*connection);
      }
      ++connection;
    }
    if (events[0].revents != 0) {
      if (auto channel = listener_.accept()) connections_.push_back({std::move(channel)});
    }
    keep_time();
    return has_events;
  }

  void keep_time() {
    const auto now = std::chrono::steady_clock::now();
    // Capped, so that time spent suspended does not count against the ranks.
    seconds_ +=
        std::min(std::chrono::duration<double>(now - std::exchange(now_, now)).count(), 1.0);
    if (seconds_ >= next_heartbeat_) {
      next_heartbeat_ = seconds_ + kHeartbeatSeconds;
      options_.heartbeat(pids_);
    }
    if (run_ == nullptr || run_->is_ending()) return;
    if (!failed_at_ && (!stops_.empty() || board_->has_mismatch())) failed_at_ = seconds_;
    if (failed_at_) {
      if (seconds_ - *failed_at_ > std::min(kMostSecondsAfterFailure, options_.timeout_seconds))
        conclude();
    } else if (seconds_ - last_progress_ > options_.timeout_seconds) {
      fail_as_timed_out();
    }
  }

  void receive(Connection& connection) {
    std::optional<Message> message = connection.channel->receive();
    if (!message) return on_hang_up(connection);
    // A rank asks this before it uses a file. That it has been read is the answer.
    if (message->header.at("type") == "turn") return connection.channel->send(Json::object());
    connection.request = std::move(message->header);
    const Rank rank = connection.request.at("rank");
    const bool is_member = rank >= 0 && rank < count_of(hosts_) && !connection.asks("join");
    connection.host = is_member ? hosts_[rank] : nullptr;
    if (!is_idle(connection)) last_progress_ = seconds_;
    if (is_member) note_request(connection);
    for (const Json& claim : connection.request.value("claims", Json::array()))
      claims_.add(claim, rank);
    carry_out(connection, message->payload);
    if (is_member && ++request_count_ % kRequestsPerWakeUp == 0) wake_first_sleeper();
    if (!connection.asks("join")) offer_answer(connection);
  }

  void on_hang_up(Connection& connection) {
    ProcessHost* host = connection.host;
    const bool is_rank = host != nullptr && &host->main == &connection && host->is_running();
    const bool is_awaited = connection.asks("join") || (connection.is_script && !has_script_ended_);
    const Rank rank = is_rank ? host->rank()
                      : is_awaited && connection.asks("join")
                          ? connection.request.at("rank").get<Rank>()
                          : -1;
    connection.request = nullptr;
    if (!is_rank && !is_awaited) return;
    const Json death = options_.ask_parent({{"type", "death"}, {"pid", connection.channel->pid()}});
    has_script_ended_ |= connection.is_script;
    if (death.value("is_clean", false) && (is_rank || connection.is_script)) {
      if (!is_rank) return;
      connection.request = {{"type", "end"}};
      host->known.has_ended = true;
      return offer_answer(connection);
    }
    Stop& stop = stops_.emplace_back(death, rank);
    if (!is_rank) return;
    if (stop.place.line == 0) {
      stop.place = host->known.place;
      stop.place.text += "\n    which was its last call";
    }
    stop_rank(*host);
  }

  static void stop_rank(ProcessHost& host) {
    host.has_stopped = true;
    host.unsent.reset();
    host.wake_time.reset();
  }

  /// A request that shows only that a rank is waiting.
  bool is_idle(const Connection& connection) {
    return connection.asks("pause") || (connection.asks("read") && can_answer(connection));
  }

  void note_request(Connection& connection) {
    ProcessHost& host = *connection.host;
    const Json& request = connection.request;
    if (&connection != &host.main) {
      has_side_request_ = true;
      return;
    }
    host.is_away = false;
    host.wake_time.reset();
    host.has_busy_threads = request.value("has_busy_threads", false);
    RankStatus& known = host.known;
    known.has_ended = connection.asks("end");
    if (!request.at("place").is_null()) known.place = read_place(request.at("place"), host.rank());
    known.unwinding.reset();
    if (request.contains("unwinding"))
      known.unwinding.emplace(request.at("unwinding"), host.rank());
    const bool awaits_keys = connection.asks("read") && !can_answer(connection);
    known.awaited_keys = awaits_keys ? request.at("keys").dump() : "";
  }

  void carry_out(Connection& connection, const std::shared_ptr<const std::string>& payload) {
    Json& request = connection.request;
    ProcessHost* host = connection.host;
    if (connection.asks("join") && request.at("rank") < 0) {
      connection.is_script = true;
      request["type"] = "start";
    } else if (connection.asks("stop")) {
      stops_.emplace_back(request, request.at("rank"));
      if (host != nullptr) stop_rank(*host);
    } else if (connection.asks("end")) {
      has_script_ended_ |= connection.is_script && host == nullptr;
      claims_.add_summary(request, report_);
    } else if (connection.asks("write")) {
      request["is_written"] = store_.write(request);
      for (Connection& other : connections_) {
        if (other.asks("read")) offer_answer(other);
      }
    } else if (connection.asks("group")) {
      board_->note_creation(request.at("members"), read_place(request.at("place"), host->rank()));
    } else if (connection.asks("call")) {
      issue(connection, payload);
    }
  }

  void issue(Connection& connection, const std::shared_ptr<const std::string>& payload) {
    ProcessHost& host = *connection.host;
    const Json& request = connection.request;
    std::vector<Call> calls = read_calls(request, payload);
    host.known.last_call = calls[0].describe();
    report_.group_count += calls[0].name == "init_process_group" ? 1 : 0;
    const std::shared_ptr<Operation> operation =
        board_->issue(host, std::move(calls), request.at("lane"));
    host.undelivered[request.at("id")] = {operation, &connection};
    // A sum, since the order in which ranks issue their calls is the schedule's.
    const Random call = Random(request.at("is_pickled") ? 0 : hash_text(*payload));
    report_.digest +=
        call.at(host.rank()).at(hash_text(operation->queue.name())).at(operation->position).bits();
  }

  bool can_answer(const Connection& connection) {
    const Json& request = connection.request;
    if (request.is_null() || connection.asks("stop")) return false;
    if (connection.asks("read")) return !request.value("blocks", false) || store_.has_all(request);
    if (connection.host == nullptr) return true;
    const auto is_awaited = [&](std::int64_t id) {
      return connection.asks("end") ||
             (request.contains("ids") && std::ranges::count(request.at("ids"), Json(id)) > 0);
    };
    return connection.host->is_running() &&
           std::ranges::none_of(connection.host->undelivered, [&](const auto& entry) {
             return !entry.second.operation->is_complete() && is_awaited(entry.first);
           });
  }

  /// Answers now, or in the rank's next turn, if there is an answer.
  void offer_answer(Connection& connection) {
    if (!can_answer(connection)) return;
    ProcessHost* host = connection.host;
    if (host == nullptr || &host->main != &connection) return answer(connection);
    if (host->wake_time) return;
    if (is_idle(connection) && host->known.awaited_keys.empty()) {
      host->wake_time =
          virtual_seconds_ + std::max(connection.request.value("seconds", 0.0), kPollSeconds);
    } else {
      schedule(*host);
    }
  }

  void schedule(ProcessHost& host) {
    host.wake_time.reset();
    if (!host.main.asks("end") && can_answer(host.main)) host.unsent = answer_to(host.main);
    if (!std::exchange(host.is_scheduled, true)) run_->scheduler.make_ready(host);
  }

  void wake(ProcessHost* host) {
    last_progress_ = seconds_;
    for (Connection& connection : connections_) {
      if (connection.host == host) offer_answer(connection);
    }
  }

  void answer(Connection& connection) {
    const Answer made = answer_to(connection);
    connection.channel->send(made.header, made.payload);
  }

  /// Any answer brings the results of the thread's calls that have ended by then.
  Answer answer_to(Connection& connection) {
    const Json request = std::exchange(connection.request, nullptr);
    const std::string& type = request.at("type").get_ref<const std::string&>();
    Json reply = type == "read" ? store_.read(request) : Json::object();
    reply["is_written"] = request.value("is_written", false);
    if (type == "join") reply["world"] = world_count_;
    reply["results"] = Json::array();
    std::vector<std::string_view> payload;
    std::vector<std::shared_ptr<Operation>> delivered;
    ProcessHost* host = connection.host;
    if (host != nullptr && &host->main == &connection) host->known.awaited_keys.clear();
    if (host != nullptr && (type == "call" || type == "wait" || type == "pause")) {
      const Json ids = request.value("ids", Json::array({request.value("polled", -1)}));
      std::erase_if(host->undelivered, [&](const auto& entry) {
        const auto& [operation, issuer] = entry.second;
        const bool is_awaited = std::ranges::count(ids, Json(entry.first)) > 0;
        if (!operation->is_complete() || (issuer != &connection && !is_awaited)) return false;
        if (is_awaited) host->await(operation->queue, operation->position);
        reply["results"].push_back({entry.first, operation->source});
        for (const Delivery& each : operation->deliveries) {
          payload.insert(payload.end(), each.bytes.begin(), each.bytes.end());
        }
        delivered.push_back(operation);
        return true;
      });
    }
    return {std::move(reply), std::move(payload), std::move(delivered)};
  }

  static void end_rank(ProcessHost& host) {
    host.undelivered.clear();
    host.finish();
  }

  Listener& listener_;
  const JobOptions& options_;
  const std::int32_t core_count_ = usable_core_count();
  JobReport report_;
  std::vector<pid_t> pids_;
  std::list<Connection> connections_;
  KeyStore store_;
  Claims claims_;
  std::vector<Stop> stops_;
  bool has_script_ended_ = false;
  std::int64_t world_count_ = 0;

  // Of the world that is running.
  std::map<Rank, Connection*> joined_;
  RunState* run_ = nullptr;
  std::optional<CallBoard> board_;
  std::vector<ProcessHost*> hosts_;
  std::int64_t request_count_ = 0;
  bool has_side_request_ = false;  ///< From a thread other than a rank's main one.

  std::chrono::steady_clock::time_point now_ = std::chrono::steady_clock::now();
  double seconds_ = 0;
  double virtual_seconds_ = 0;
  double last_progress_ = 0;
  double next_heartbeat_ = 0;
  double patience_seconds_ = kFirstPatienceSeconds;
  std::optional<double> failed_at_;
};

void ProcessHost::step() { job_.take_turn(*this); }

}  // namespace

JobReport run_job(Listener& listener, const JobOptions& options) {
  return Job(listener, options).run();
}

}  // namespace shardsim::sim::runtime
