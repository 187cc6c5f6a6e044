#include "tools/explain/log_reader.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <utility>

#include "shardsim/core/text.h"
#include "shardsim/scenario/scenario.h"
#include "tools/torchrec/printed_rows.h"

namespace shardsim::explain {
namespace {

constexpr std::size_t kMostMessageBytes = std::size_t{1} << 20U;
constexpr std::size_t kMostFrames = 1000;
constexpr std::size_t kMostWrappedLines = 16;
/// Each message has one of these on its first line.
constexpr std::array<std::string_view, 14> kOpenings = {"[rank",      "ank ",
                                                        "anks ",      "ProcessGroup",
                                                        "atchdog",    "NCCL",
                                                        "gloo",       "collective",
                                                        "imed out",   "preamble",
                                                        "] started",  "dump signal",
                                                        "Root Cause", "terminated with signal"};

/// How Python, CUDA, NCCL, launchers, clusters and shells tell of a failure.
constexpr std::array<std::string_view, 20> kFailures = {"Error: ",
                                                        "Exception: ",
                                                        "Traceback (most recent call last)",
                                                        "Fatal Python error",
                                                        "Assertion ",
                                                        "Got completion",
                                                        "exitcode",
                                                        "exits with return code",
                                                        "exited on signal",
                                                        "death signal",
                                                        " died",
                                                        ": error: ",
                                                        "CANCELLED",
                                                        "Evicted",
                                                        "Segmentation fault",
                                                        "Bus error",
                                                        "core dumped",
                                                        "Killed",
                                                        "was killed",
                                                        "terminate called"};

bool mentions(std::string_view text, std::string_view part) { return text.find(part) != text.npos; }

}  // namespace

/// Reads from the front of a text.
struct Scanner {
  std::string_view rest;

  bool skip(std::string_view word) {
    const bool is_there = rest.starts_with(word);
    if (is_there) rest.remove_prefix(word.size());
    return is_there;
  }

  /// Moves past `word`, if it begins within a few bytes.
  bool seek(std::string_view word, std::size_t reach) {
    const std::size_t at = rest.substr(0, reach + word.size()).find(word);
    if (at != rest.npos) rest.remove_prefix(at + word.size());
    return at != rest.npos;
  }

  /// One of `ends` must follow, or the line may have been cut within the number. A count of
  /// 2^64 − 1, which stands for an unknown one, is -1.
  std::optional<std::int64_t> number(std::string_view ends) {
    std::int64_t value = -1;
    const char* const end = std::from_chars(rest.data(), rest.data() + rest.size(), value).ptr;
    const auto size = static_cast<std::size_t>(end - rest.data());
    if (size == 0 || size == rest.size() || !mentions(ends, {end, 1})) return std::nullopt;
    rest.remove_prefix(size);
    return value < -1 || value > std::int64_t{1} << 61U ? -1 : value;
  }

  std::optional<Rank> rank(std::string_view ends) {
    const auto value = number(ends);
    if (!value || *value < 0 || *value >= sim::kMaxWorldSize) return std::nullopt;
    return static_cast<Rank>(*value);
  }

  /// Ranks between commas.
  std::vector<Rank> ranks(std::string_view ends) {
    std::vector<Rank> all;
    do {
      const auto next = rank("," + std::string(ends));
      if (!next) return {};
      all.push_back(*next);
    } while (skip(","));
    return all;
  }

  /// Empty if `end` is not near.
  std::string_view until(std::string_view end) {
    const std::string_view before = rest;
    return seek(end, 200) ? before.substr(0, before.size() - rest.size() - end.size()) : "";
  }
};

namespace {

/// As dumps and `launch` spell it.
std::string operation_named(std::string_view op_type) {
  std::string name = lower_case(op_type);
  for (const std::string_view joined : {"allreduce", "allgather", "alltoall"}) {
    const std::size_t at = name.find(joined);
    if (at != name.npos)
      name.replace(at + 3, joined == "alltoall" ? 2 : 0, joined == "alltoall" ? "_to_" : "_");
  }
  return name == "all_to_all_base" ? "all_to_all" : name;
}

/// An error that another rank's fault causes.
bool is_echo(std::string_view error) {
  constexpr std::array<std::string_view, 12> kSigns = {"nccl",
                                                       "/gloo/",
                                                       "distbackenderror",
                                                       "distnetworkerror",
                                                       "diststoreerror",
                                                       "monitoredbarrier",
                                                       "detected mismatch",
                                                       "keyboardinterrupt",
                                                       "signalexception",
                                                       "timed out waiting",
                                                       "signal: terminated",
                                                       "timeout"};
  const std::string lower = lower_case(error);
  return std::ranges::any_of(kSigns, [&](std::string_view sign) { return mentions(lower, sign); });
}

/// The tag by which a launcher tells its processes apart, such as "[default3]:", if there is one.
std::string launcher_tag(std::string_view line) {
  Scanner scanner{line};
  return scanner.seek("[default", 80) ? std::string(scanner.until("]")) : "";
}

}  // namespace

/// Goes through the phrases of a line and its continuations. Each head, tag or phrase changes who
/// is taken to speak, so the messages of several ranks may share a line.
class LogReader::Message {
 public:
  Message(LogReader& reader, std::string_view text) : reader_(reader), text_{text} {}

  void read() {
    while (!text_.rest.empty()) {
      const Scanner start = text_;
      if (read_head() || read_watchdog() || read_gloo() || read_death() || read_symptom()) continue;
      text_ = {start.rest.substr(1)};
    }
  }

 private:
  bool read_head() {
    if (!text_.skip("[")) return false;
    const Scanner start = text_;
    if (text_.skip("rank")) {
      speaker_ = {.rank = text_.rank("]")};
      // Two prefixes in a row do not say whose message follows.
      while (text_.skip("]:[rank") && text_.rank("]")) speaker_.rank.reset();
      text_.skip("]:[E");
    } else if (text_.skip("E") && text_.seek("ProcessGroup", 32)) {
      speaker_ = {};
    } else if (text_ = start; text_.skip("Rank")) {
      speaker_.member = text_.rank("]");
    } else if (text_.skip("PG")) {
      read_group_tag({text_.until("]")});
    } else if (const std::vector<Rank> members = text_.ranks("]"); text_.skip("]")) {
      read_desync(members);
    }
    return true;
  }

  /// "3Rank1", "3(tp)Rank1" or "ID3PGGUID7(tp)Rank1".
  void read_group_tag(Scanner tag) {
    const std::size_t rank_at = tag.rest.rfind("Rank");
    if (rank_at == tag.rest.npos) return;
    speaker_.member = Scanner{std::string(tag.rest.substr(rank_at + 4)) + "]"}.rank("]");
    tag.rest = tag.rest.substr(0, rank_at);
    speaker_.is_group_named = tag.seek("GUID", 16);
    const bool is_default = mentions(tag.rest, "(default_pg)");
    speaker_.group = is_default ? "0" : std::string(tag.rest.substr(0, tag.rest.find('(')));
  }

  bool read_watchdog() {
    LoggedStatus status = speaker_;
    if (text_.skip("WorkNCCL(SeqNum=")) {
      status.stuck = text_.number(",");
      if (text_.skip(",OpType=")) status.operation = operation_named(text_.until(","));
      if (text_.skip("NumelIn=")) status.input_count = text_.number(",").value_or(-1);
      if (text_.skip(",NumelOut=")) status.output_count = text_.number(",").value_or(-1);
    } else if (text_.skip("detectedbywatchdogatwork") || text_.skip("TimeoutatNCCLwork")) {
      text_.skip("sequenceid");
      if (text_.skip(":")) status.stuck = text_.number(",P");
      read_counts(status);
    } else if (text_.skip("Receivedadumpsignal")) {
      read_counts(status);
    } else {
      return false;
    }
    status.stuck ? hear_failure("signs of a timeout") : hear("signs of a timeout");
    if (status.stuck.value_or(1) > 0 && (status.stuck || status.enqueued)) {
      reader_.statuses_.push_back(std::move(status));
    }
    return true;
  }

  /// By their labels, and never beyond the head of another message.
  void read_counts(LoggedStatus& status) {
    const std::string_view near = text_.rest.substr(0, 200);
    const std::string own = lower_case(near.substr(0, near.find('[')));
    const auto labelled = [&](std::string_view label, std::string_view ends) {
      Scanner scanner{own};
      return scanner.seek(label, own.size()) && scanner.seek("work:", 4) ? scanner.number(ends)
                                                                         : std::nullopt;
    };
    status.enqueued = labelled("lastenqueued", ",");
    status.completed = labelled("lastcompleted", ".,");
  }

  /// TORCH_NCCL_DESYNC_DEBUG's report, after a list of ranks.
  void read_desync(const std::vector<Rank>& members) {
    LoggedStatus status;
    if (text_.skip("finishedcollective#")) {
      status.enqueued = status.completed = text_.number(",");
    } else if (text_.skip("joinedbutdidn'tfinishcollective#")) {
      status.stuck = text_.number("(");
    } else if (text_.skip("Timeoutatcollective:") && text_.seek(",#", 64)) {
      status.stuck = text_.number("-");
    } else if (text_.skip("arethelaggingranks") && text_.seek("neverjoined", 40)) {
      status.enqueued = status.completed = 0;
    } else if (text_.skip("started")) {
      status.stuck = snapshot_number_;
    }
    if (status.stuck.value_or(0) <= 0 && !status.enqueued) return;
    hear("signs of a timeout");
    for (const Rank member : members) {
      status.member = member;
      reader_.desync_statuses_.push_back(status);
    }
  }

  bool read_gloo() {
    Evidence& evidence = reader_.evidence_;
    if (text_.skip("#")) {
      const auto number = text_.number("s");
      if (text_.skip("startedranks:")) snapshot_number_ = number;
    } else if (text_.skip("op.preamble.length<=op.nbytes.")) {
      const auto got = text_.number("v");
      const auto expected = text_.skip("vs") ? text_.number(".") : std::nullopt;
      hear("an abort inside gloo");
      if (!evidence.reported.empty()) return true;
      evidence.reported.push_back(
          {.check = "collective-match",
           .message = fmt::format(
               "a rank received {} than it expected, and gloo aborted it. The ranks differ in a "
               "call, a size or a split, and the log does not say which rank is wrong. Run with "
               "TORCH_DISTRIBUTED_DEBUG=DETAIL to compare each call before it starts.",
               got && expected ? fmt::format("{} bytes, {} more", *got, *got - *expected)
                               : "more bytes")});
    } else if (text_.skip("Rank")) {
      text_.skip("s");
      read_about(text_.ranks("fis"));
    } else {
      return false;
    }
    return true;
  }

  /// What TORCH_DISTRIBUTED_DEBUG=DETAIL says of these members.
  void read_about(const std::vector<Rank>& members) {
    sim::runtime::Stall& barrier = reader_.evidence_.monitored_barrier;
    if (members.empty()) return;
    if (text_.skip("failedtopassmonitoredBarrier")) {
      hear("a failed monitored barrier");
      barrier.missing.insert(barrier.missing.end(), members.begin(), members.end());
      barrier.waiting.push_back(0);
      if (speaker_.rank.value_or(0) != 0) reader_.is_barrier_in_subgroup_ = true;
    } else if (text_.skip("successfullyreachedmonitoredBarrier")) {
      hear("a failed monitored barrier");
      barrier.waiting.push_back(members[0]);
      if (speaker_.rank.value_or(members[0]) != members[0]) reader_.is_barrier_in_subgroup_ = true;
    } else if (text_.skip("isrunningcollective:CollectiveFingerPrint(")) {
      hear("a mismatch");
      // A rank names itself first.
      if (speaker_.rank && !std::exchange(speaker_.member, members[0])) {
        reader_.fingerprint_speakers_[members[0]] = *speaker_.rank;
      }
      read_fingerprint(members[0]);
    }
  }

  void read_fingerprint(Rank member) {
    Fingerprint print;
    if (text_.skip("SequenceNumber=")) print.number = text_.number(",O").value_or(0) + 1;
    if (!text_.seek("OpType=", 1)) return;
    const std::size_t end = text_.rest.substr(0, 64).find_first_of(",)");
    if (end == text_.rest.npos) return;
    print.call.name = operation_named(text_.rest.substr(0, end));
    text_.rest.remove_prefix(end);
    if (text_.skip(",TensorShape=[")) {
      std::vector<std::int64_t> shape;
      for (std::optional<std::int64_t> size; (size = text_.number(",]")); text_.skip(",")) {
        if (shape.size() < 16) shape.push_back(std::clamp<std::int64_t>(*size, 0, INT32_MAX));
      }
      if (!text_.skip("],TensorDtypes=")) return;
      const std::string_view dtype = text_.until(",");
      if (dtype.empty()) return;
      print.call.parts.push_back(part_of(dtype, shape));
    } else if (!text_.skip(")")) {
      return;
    }
    reader_.fingerprints_.try_emplace(member, std::move(print));
  }

  /// As torchrun and mp.spawn report it. The watchdog and the launcher send other signals than
  /// these.
  bool read_death() {
    std::optional<Rank> rank;
    std::string_view signal;
    if (text_.skip("RootCause(firstobservedfailure)") && text_.seek("rank:", 200)) {
      rank = text_.rank("(");
      const std::int64_t sign = text_.seek("exitcode:", 40) && text_.skip("-") ? -1 : 1;
      const std::int64_t code = sign * text_.number("(").value_or(0);
      signal = code == -9 ? "SIGKILL" : code == -11 ? "SIGSEGV" : "";
      if (rank && code > 0 && !reader_.troubled_.contains(*rank) &&
          !reader_.raisers_.contains(*rank)) {
        reader_.evidence_.note_gap(
            "root-cause",
            fmt::format(
                "torchrun saw rank {} fail first, with exit code {}, and the log does not say why.",
                *rank, code));
      }
    } else if (text_.skip("ProcessExitedException:process")) {
      rank = text_.rank("t");
      if (text_.skip("terminatedwithsignal")) signal = text_.rest.substr(0, 7);
    } else {
      return false;
    }
    if (!rank || (signal != "SIGKILL" && signal != "SIGSEGV") || reader_.troubled_.contains(*rank))
      return true;
    reader_.has_spoken_ = true;
    std::string& error = reader_.evidence_.rank(*rank).error;
    if (error.empty()) error = "died of " + std::string(signal);
    return true;
  }

  bool read_symptom() {
    const auto is_next = [&](std::initializer_list<std::string_view> phrases) {
      return std::ranges::any_of(phrases,
                                 [&](std::string_view phrase) { return text_.skip(phrase); });
    };
    if (is_next({"Timedoutwaiting", "timedoutinblockingwait", "Operationtimedoutafter",
                 "NCCLoperationtimedout"})) {
      if (RankEvidence* rank = hear_failure("signs of a timeout")) rank->failed_in_call = true;
    } else if (text_.skip("/gloo/") && text_.seek("]", 60) &&
               (text_.seek("Connectionresetbypeer", 60) ||
                text_.seek("Connectionclosedbypeer", 60))) {
      if (RankEvidence* rank = hear_failure("a lost connection, so some rank had died or ended"))
        rank->failed_in_call = true;
    } else if (is_next({"watchdoggotstuckfor"})) {
      RankEvidence* rank = hear("a watchdog that is itself stuck, which is no sign of a mismatch");
      if (rank != nullptr) rank->doubt = "the watchdog is stuck, in CUDA or on the GIL";
    } else if (is_next({"Watchdogcaughtcollective", "FirstPGonthisranktosignal",
                        "Observedflightrecorderdumpsignal", "takingtheentireprocessdown",
                        "SomeNCCLoperationshavefailed"})) {
      hear("signs of a timeout");
    } else {
      return false;
    }
    return true;
  }

  /// Gives the speaker, if it is known.
  RankEvidence* hear(const char* symptom) {
    reader_.has_spoken_ = true;
    reader_.evidence_.symptoms.insert(symptom);
    return speaker_.rank ? &reader_.evidence_.rank(*speaker_.rank) : nullptr;
  }

  /// The same for a rank whose own call has failed.
  RankEvidence* hear_failure(const char* symptom) {
    RankEvidence* const rank = hear(symptom);
    if (rank == nullptr) return nullptr;
    reader_.troubled_.insert(*speaker_.rank);
    rank->outlived_error = !rank->error.empty();
    return rank;
  }

  LogReader& reader_;
  Scanner text_;
  LoggedStatus speaker_;
  std::optional<std::int64_t> snapshot_number_;
};

void LogReader::add_line(std::string_view raw) {
  const std::string line = sim::targets::as_plain_text(raw);
  if (add_watchdog_frame(line)) return;
  if (std::ranges::any_of(kFailures, [&](std::string_view sign) { return mentions(line, sign); })) {
    has_spoken_ = true;
    // The last line of a traceback says more than its first.
    std::string& first = evidence_.failure_line;
    if (first.empty() || mentions(first, "Traceback"))
      first = printable(trim_blanks(line).substr(0, 200));
  }
  Scanner prefix{line};
  const Rank rank = prefix.seek("[rank", line.size()) ? prefix.rank("]").value_or(-1) : -1;
  if (rank >= 0 && prefix.skip("]: ")) add_traceback_line(rank, prefix.rest);
  if (rank < 0 && spawned_rank_ >= 0) add_traceback_line(spawned_rank_, line);
  // mp.spawn's parent prints a child's traceback under this heading.
  if (Scanner heading{line}; heading.skip("-- Process "))
    spawned_rank_ = heading.rank(" ").value_or(-1);
  if (rank >= 0 || mentions(line, "ProcessGroup") || message_.size() > kMostMessageBytes)
    end_message();
  // Most lines of a log are neither a message nor near enough to one to continue it.
  if (std::ranges::none_of(kOpenings,
                           [&](std::string_view word) { return mentions(line, word); })) {
    if (message_.empty() || ++plain_line_count_ > kMostWrappedLines) return end_message();
  } else {
    plain_line_count_ = 0;
  }
  // Mail quotes each line of a paste.
  const std::size_t start = std::min(line.find_first_not_of("> "), line.size());
  std::ranges::copy_if(line.substr(start), std::back_inserter(message_),
                       [](char c) { return c != ' '; });
  if (!mentions(line, "Stack trace of the failed collective")) return;
  end_message();
  const auto is_own = [&](const LoggedStatus& status) {
    return status.rank.value_or(-1) == rank && status.stuck;
  };
  const auto near = std::span(statuses_).last(std::min(statuses_.size(), kMostFrames));
  const auto own = std::find_if(near.rbegin(), near.rend(), is_own);
  Stack& stack = watchdog_stacks_[launcher_tag(line)] = {};
  if (own != near.rend()) stack.status = &*own - statuses_.data();
}

/// "#0 all_reduce from /x/y.py:12", with the innermost first.
bool LogReader::add_watchdog_frame(std::string_view line) {
  Scanner scanner{line};
  if (watchdog_stacks_.empty() || !scanner.seek("#", 200)) return false;
  const auto depth = scanner.number(" ");
  const std::string_view function = scanner.skip(" ") ? scanner.until(" from ") : "";
  const std::string_view where = trim_blanks(scanner.rest);
  const auto number = parse_id(where.substr(where.rfind(':') + 1));
  if (!depth || function.empty() || !number) return false;
  Stack& stack = watchdog_stacks_[launcher_tag(line)];
  // Frames have no rank of their own, so they are dropped once two stacks run into each other.
  if (*depth != count_of(stack.lines) || stack.lines.size() == kMostFrames) stack.status.reset();
  if (!stack.status) return true;
  stack.lines.push_back(
      {std::string(function), std::string(where.substr(0, where.rfind(':'))), *number});
  statuses_[*stack.status].place = place_of(stack);
  return true;
}

/// PyTorch puts "[rank3]: " before each line of an exception that nothing caught.
void LogReader::add_traceback_line(Rank rank, std::string_view text) {
  if (text.starts_with("Traceback (most recent call last)")) tracebacks_[rank] = {};
  const auto open = tracebacks_.find(rank);
  if (open == tracebacks_.end()) return add_other_line(rank, text);
  if (text.empty() || text.starts_with("Traceback")) return;
  std::vector<Stack::Line>& lines = open->second.lines;
  if (Scanner frame{text}; frame.skip("  File \"") && lines.size() < kMostFrames) {
    const std::string file(frame.until("\", line "));
    const auto line = frame.number(",");
    if (line && frame.skip(", in "))
      lines.insert(lines.begin(), {std::string(frame.rest), file, *line});
  }
  if (text.starts_with(' ') || lines.empty()) return;
  has_spoken_ = true;
  RankEvidence& own = evidence_.rank(rank);
  // Of chained exceptions, the first is the cause.
  if (raisers_.insert(rank).second) {
    own.place = place_of(open->second);
    // A call that is aborted leaves garbage, on which any code may fail.
    if (is_echo(text) || troubled_.contains(rank)) {
      own.echo = printable(text.substr(0, std::min<std::size_t>(text.find(':'), 80)));
    } else {
      own.error = "raised " + printable(text.substr(0, 200)) + (text.size() > 200 ? "…" : "");
    }
    const auto is_unrecorded = [](const Stack::Line& frame) {
      return mentions(frame.file, "/torch/distributed/") &&
             (frame.function == "send" || frame.function == "recv" ||
              frame.function == "monitored_barrier");
    };
    if (own.error.empty() && std::ranges::any_of(lines, is_unrecorded)) {
      own.doubt = "failed in a send, a receive or a monitored barrier";
    }
  }
  tracebacks_.erase(open);
  spawned_rank_ = -1;
}

/// A program's own logger may use PyTorch's prefix. A traceback amid its lines was then caught.
void LogReader::add_other_line(Rank rank, std::string_view text) {
  if (text.empty() || text.starts_with(' ') || mentions(text, "above exception")) return;
  if (!raisers_.contains(rank)) {
    if (!mentions(text, "Error")) loggers_.insert(rank);
  } else if (RankEvidence& own = evidence_.rank(rank);
             loggers_.contains(rank) && !own.error.empty()) {
    own.error.clear();
    own.place = nullptr;
    raisers_.erase(rank);
  }
}

const SourcePlace* LogReader::place_of(const Stack& stack) {
  std::vector<Frame> frames;
  frames.reserve(stack.lines.size());
  for (const Stack::Line& line : stack.lines)
    frames.push_back({line.function, line.file, line.line});
  return evidence_.place_of(frames);
}

void LogReader::end_message() {
  Message(*this, message_).read();
  message_.clear();
}

bool LogReader::end_file() {
  end_message();
  watchdog_stacks_.clear();
  return std::exchange(has_spoken_, false);
}

void LogReader::finish() {
  add_statuses(std::move(statuses_), std::move(desync_statuses_), evidence_);
  add_fingerprints();
  sim::runtime::Stall& barrier = evidence_.monitored_barrier;
  for (std::vector<Rank>* ranks : {&barrier.waiting, &barrier.missing}) {
    const std::set<Rank> distinct(ranks->begin(), ranks->end());
    ranks->assign(distinct.begin(), distinct.end());
    if (!distinct.empty())
      evidence_.least_world_size = std::max(evidence_.least_world_size, ranks->back() + 1);
  }
  // The barrier has no entry in a dump, so its timeout is not that of the last call there.
  for (const Rank rank : barrier.waiting) evidence_.rank(rank).failed_in_call = false;
  if (!is_barrier_in_subgroup_) return;
  barrier = {};
  evidence_.note_gap("subgroup",
                     "The monitored barrier is a subgroup's, whose ranks the log does not give.");
}

void LogReader::add_fingerprints() {
  const bool is_subgroup = std::ranges::any_of(
      fingerprint_speakers_, [](const auto& speaker) { return speaker.first != speaker.second; });
  const bool is_one_call = std::ranges::all_of(fingerprints_, [&](const auto& print) {
    return print.second.number == fingerprints_.begin()->second.number;
  });
  for (auto& [member, print] : fingerprints_) {
    if (is_subgroup && !fingerprint_speakers_.contains(member)) continue;
    const Rank rank = is_subgroup ? fingerprint_speakers_.at(member) : member;
    if (!is_one_call) print.call.name += fmt::format(" as its call {}", print.number);
    evidence_.fingerprints[rank] = {.number = is_one_call ? print.number : 0,
                                    .call = evidence_.shared(print.call),
                                    .place = evidence_.rank(rank).place};
  }
}

}  // namespace shardsim::explain
