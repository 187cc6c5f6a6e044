#include "tools/explain/dump_reader.h"

#include <algorithm>
#include <charconv>
#include <utility>

#include "shardsim/core/text.h"
#include "shardsim/plan/arithmetic.h"
#include "shardsim/scenario/scenario.h"
#include "tools/explain/plain_data.h"

namespace shardsim::explain {
namespace {

using io::require_format;
using Shape = std::vector<std::int64_t>;

/// Sums and differences of a few stay in range.
constexpr std::int64_t kGreatestCount = std::int64_t{1} << 61U;
constexpr std::int64_t kMillisecondNs = 1'000'000;
constexpr std::int64_t kLongestDefaultTimeoutMs = 1'800'000;
/// From a call's timeout to the handler's dump, on a busy host.
constexpr std::int64_t kLongestHandlerNs = 60'000 * kMillisecondNs;
constexpr const char* kInUnlistedCall = "in a call that the dump does not list";

/// Each run of digits.
std::vector<std::int64_t> numbers_in(std::string_view text) {
  std::vector<std::int64_t> numbers;
  for (std::size_t at = 0; (at = text.find_first_of("0123456789", at)) != text.npos;) {
    const char* const first = text.data() + at;
    at += std::from_chars(first, text.data() + text.size(), numbers.emplace_back(kGreatestCount))
              .ptr -
          first;
  }
  return numbers;
}

Rank as_rank(std::int64_t number) {
  require_format(number >= 0 && number < sim::kMaxWorldSize, "it names a rank beyond 65,535");
  return static_cast<Rank>(number);
}

std::int64_t elements_of(const Shape& shape) {
  std::int64_t count = 1;
  for (const std::int64_t size : shape)
    count = saturating_multiply(count, std::max<std::int64_t>(size, 1));
  require_format(count < kGreatestCount, "it has a tensor of more than 2^61 elements");
  return std::ranges::count(shape, 0) > 0 ? 0 : count;
}

/// Whose shape all members must share.
enum class Shared : std::uint8_t { Nothing, Dtype, Input, InputCount, Output, OutputCount };

Shared shared_in(std::string_view operation) {
  static const std::map<std::string_view, Shared> by_operation = {
      {"all_reduce", Shared::Input},
      {"allreduce_coalesced", Shared::Input},
      {"broadcast", Shared::Input},
      {"_broadcast_oop", Shared::Output},
      {"reduce", Shared::Input},
      {"_reduce_oop", Shared::Input},
      {"all_gather", Shared::Input},
      {"_all_gather_base", Shared::InputCount},
      {"all_gather_into_tensor_coalesced", Shared::InputCount},
      {"gather", Shared::Input},
      {"gather_single", Shared::InputCount},
      {"scatter", Shared::Output},
      {"reduce_scatter", Shared::Output},
      {"_reduce_scatter_base", Shared::OutputCount},
      {"reduce_scatter_tensor_coalesced", Shared::OutputCount},
      {"all_to_all", Shared::Dtype},
      {"send", Shared::InputCount},
      {"recv", Shared::OutputCount}};
  const auto found = by_operation.find(operation);
  return found == by_operation.end() ? Shared::Nothing : found->second;
}

class DumpReader {
 public:
  DumpReader(std::string_view bytes, Evidence& evidence)
      : data_(bytes, bytes.starts_with('\x80')), evidence_(evidence) {}

  Dump read(std::int64_t written_ns) {
    Value entries = data_.root();
    if (entries.kind == Value::Kind::Dict) {
      const Value root = entries;
      entries = data_.at(root, "entries");
      config_ = data_.at(root, "pg_config");
      status_ = data_.at(root, "pg_status");
      require_format(entries.kind != Value::Kind::None || config_.kind != Value::Kind::None,
                     "it has neither \"entries\" nor \"pg_config\"");
      trusts_all_to_all_ = numbers_in(data_.text(data_.at(root, "version"))) >= Shape{2, 4};
    }
    // Gloo files every group under one empty name, with its members numbered from 0.
    if (const Value newest = config_of(""); newest.kind != Value::Kind::None) {
      dump_.is_gloo = true;
      dump_.newest_group_size = count_of(ranks_in(newest));
    }
    for (const Value entry : data_.items(entries)) add(entry);
    dump_.is_recording = !dump_.groups.empty() || !data_.items(config_).empty();
    if (dump_.has_wrapped && status_.kind == Value::Kind::None)
      dump_.most_unlisted = kGreatestCount;
    add_statuses();
    for (Dump::Calls& calls : dump_.groups) close(calls.track);
    if (dump_.is_gloo && dump_.last_group) note_timeout(written_ns);
    return std::move(dump_);
  }

 private:
  /// Where the reading of one group stands.
  struct Cursor {
    std::size_t group = 0;
    std::int64_t transfer_number = -1;
    bool is_after_transfer = false;
    std::size_t batch_start = 0;  ///< Among the unfinished transfers, of those with that number.
  };

  std::int64_t count_in(Value value, std::int64_t if_none) {
    const std::int64_t count = data_.integer(value, if_none);
    require_format(count >= -1 && count < kGreatestCount,
                   "a size, a count or a time is out of range");
    return count;
  }

  /// Format 1.4's keys are integers.
  Value config_of(std::string_view name) {
    const std::span<const Value> items = data_.items(config_);
    for (std::size_t i = 0; i + 1 < items.size(); i += 2) {
      const bool is_number = items[i].kind == Value::Kind::Integer;
      if (is_number ? std::to_string(items[i].number) == name : data_.text(items[i]) == name) {
        return items[i + 1];
      }
    }
    return {};
  }

  std::vector<Rank> ranks_in(Value config) {
    const Value listed = config.kind == Value::Kind::Dict ? data_.at(config, "ranks") : config;
    std::vector<Rank> ranks;
    if (listed.kind == Value::Kind::Text) {
      for (const std::int64_t rank : numbers_in(data_.text(listed))) ranks.push_back(as_rank(rank));
    } else {
      for (const Value rank : data_.items(listed))
        ranks.push_back(as_rank(data_.integer(rank, -1)));
    }
    return ranks;
  }

  /// `names` has the group's name and description, if the dump does.
  Cursor& cursor_of(std::int64_t id, std::span<const Value> names, bool is_gloo) {
    const std::string name(names.empty() ? "" : data_.text(names[0]));
    const auto [cursor, is_new] = cursors_.try_emplace({id, name});
    if (!is_new) return cursor->second;
    Dump::Calls calls{.name = name, .is_gloo = is_gloo};
    calls.is_default = name == "0" || (name.empty() && id == 0) ||
                       (names.size() > 1 && data_.text(names[1]) == "default_pg");
    if (!is_gloo) calls.listed = ranks_in(config_of(name.empty() ? std::to_string(id) : name));
    if (name.empty() && !calls.is_default && calls.listed.empty()) {
      calls.flaw = "the dumps give neither its name nor its ranks";
    } else if (name.empty()) {
      calls.name = std::to_string(id);
    }
    const auto [place, is_first] = places_.try_emplace({is_gloo, calls.name}, dump_.groups.size());
    cursor->second.group = place->second;
    if (is_first) dump_.groups.emplace_back();
    if (!is_first) calls.track.restart_count = dump_.groups[place->second].track.restart_count + 1;
    dump_.groups[place->second] = std::move(calls);
    return cursor->second;
  }

  std::vector<Shape> shapes_at(Value entry, std::string_view key) {
    std::vector<Shape> shapes;
    for (const Value sizes : data_.items(data_.at(entry, key))) {
      Shape& shape = shapes.emplace_back();
      for (const Value size : data_.items(sizes))
        shape.push_back(std::max<std::int64_t>(count_in(size, 0), 0));
      static_cast<void>(elements_of(shape));
    }
    return shapes;
  }

  Call call_of(Value json, std::string_view operation, Dump::Calls& calls, Entry& entry) {
    // NCCL records a scatter like a gather: the rank's own piece, and then the root's list.
    const bool is_like_gather = operation == "gather" || (operation == "scatter" && !calls.is_gloo);
    const Shared shared = shared_in(is_like_gather ? "gather" : operation);
    Call call{.name = std::string(operation.empty() ? "a collective" : operation)};
    if (shared == Shared::Nothing) return call;
    const std::vector<Shape> inputs = shapes_at(json, "input_sizes");
    const std::vector<Shape> outputs = shapes_at(json, "output_sizes");
    const bool is_output = shared == Shared::Output || shared == Shared::OutputCount;
    const auto dtypes = data_.items(data_.at(json, is_output ? "output_dtypes" : "input_dtypes"));
    evidence_.lacks_dtypes |= dtypes.empty() && !(is_output ? outputs : inputs).empty();
    const auto dtype = [&](std::size_t i) {
      return i < dtypes.size() ? data_.text(dtypes[i]) : "";
    };
    if (shared == Shared::Dtype) {
      if (!dtypes.empty()) call.parts.push_back(part_of(dtype(0), std::nullopt));
      if (trusts_all_to_all_) count_all_to_all(inputs, outputs, calls, entry);
      return call;
    }
    const bool is_flat = shared == Shared::InputCount || shared == Shared::OutputCount;
    for (const Shape& shape : is_output ? outputs : inputs) {
      call.parts.push_back(
          part_of(dtype(call.parts.size()), is_flat ? Shape{elements_of(shape)} : shape));
    }
    if (operation.find("all_gather") != operation.npos && !outputs.empty()) {
      entry.expected = 0;
      for (const Shape& shape : outputs)
        entry.expected = saturating_add(entry.expected, elements_of(shape));
    }
    if (!calls.is_gloo && is_like_gather) {
      // In place of the list, the other ranks have one tensor without a dtype.
      const auto listed = data_.items(data_.at(json, "output_dtypes"));
      const bool has_no_list = listed.size() == 1 && data_.text(listed[0]) == "UNKNOWN_SCALAR";
      if (has_no_list || outputs.size() > 1) entry.is_root = !has_no_list;
    }
    if (!calls.is_gloo) return call;
    if (operation == "gather") entry.is_root = !outputs.empty();
    if (operation == "scatter") entry.is_root = !inputs.empty();
    if (operation == "all_gather" && outputs.size() == 1 && !outputs[0].empty()) {
      calls.least_size = std::max<std::int64_t>(calls.least_size, as_rank(outputs[0][0] - 1) + 1);
    }
    return call;
  }

  void count_all_to_all(const std::vector<Shape>& inputs, const std::vector<Shape>& outputs,
                        const Dump::Calls& calls, Entry& entry) {
    Shape counts;
    for (const auto& [shapes, total] :
         {std::pair{&inputs, &entry.sent}, {&outputs, &entry.expected}}) {
      *total = 0;
      for (const Shape& shape : *shapes) {
        *total = saturating_add(*total, counts.emplace_back(elements_of(shape)));
      }
    }
    if (inputs.size() > 1 && inputs.size() == outputs.size() &&
        std::ranges::is_sorted(calls.listed)) {
      entry.by_peer = &evidence_.peer_counts.emplace_back(std::move(counts));
    }
  }

  const SourcePlace* place_of(Value json) {
    frames_.clear();
    for (const Value frame : data_.items(data_.at(json, "frames"))) {
      frames_.push_back({data_.text(data_.at(frame, "name")),
                         data_.text(data_.at(frame, "filename")),
                         data_.integer(data_.at(frame, "line"), 0)});
    }
    dump_.has_frames |= !frames_.empty();
    return evidence_.place_of(frames_);
  }

  CallState state_of(Value json, bool is_gloo) {
    const std::string_view state = data_.text(data_.at(json, "state"));
    if (state == "completed") return CallState::Finished;
    if (is_gloo && data_.integer(data_.at(json, "retired"), 0) != 0) return CallState::Retired;
    return state == "started" ? CallState::Started : CallState::Queued;
  }

  void add(Value json) {
    const std::string_view full_name = data_.text(data_.at(json, "profiling_name"));
    const bool is_gloo = full_name.starts_with("gloo:");
    const std::string_view name = full_name.substr(full_name.find(':') + 1);
    const std::string_view operation = name.substr(0, name.find(' '));
    const bool is_first = dump_.groups.empty();
    Cursor& cursor = cursor_of(count_in(data_.at(json, "pg_id"), 0),
                               data_.items(data_.at(json, "process_group")), is_gloo);
    Dump::Calls& calls = dump_.groups[cursor.group];
    Entry entry{
        .number = count_in(data_.at(json, "collective_seq_id"), -1),
        .record = count_in(data_.at(json, "record_id"), is_first ? 0 : dump_.last.record + 1),
        .time_ns = count_in(data_.at(json, "time_created_ns"), 0),
        .place = place_of(json),
        .state = state_of(json, is_gloo)};
    if (entry.number < 0) entry.number = count_in(data_.at(json, "seq_id"), -1);
    require_format(entry.number >= 0, "an entry has no sequence number");
    Call call = call_of(json, operation, calls, entry);
    dump_.is_gloo |= is_gloo;
    // Gloo's sends and receives have no entry, but they are counted among the operations.
    dump_.has_unrecorded_transfers |=
        is_gloo && count_in(data_.at(json, "op_id"), 0) > entry.number;
    has_finished_entry_ |= entry.state == CallState::Finished;
    if (is_first) {
      dump_.first_ns = entry.time_ns;
      dump_.has_wrapped = count_in(data_.at(json, "record_id"), entry.number - 1) > 0;
    }
    const std::int64_t timeout_ms =
        count_in(data_.at(json, "timeout_ms"), kLongestDefaultTimeoutMs);
    dump_.timeout_ns = calls.track.timeout_ns =
        std::clamp<std::int64_t>(timeout_ms, 0, kGreatestCount / kMillisecondNs) * kMillisecondNs;

    // The parts of a coalesced call have no state of their own. The entry that closes it does.
    const bool closes = operation == "coalesced";
    const bool is_transfer = operation == "send" || operation == "recv" ||
                             data_.integer(data_.at(json, "is_p2p"), 0) != 0 ||
                             (closes && cursor.is_after_transfer);
    cursor.is_after_transfer = is_transfer && !closes;
    if (is_transfer) {
      entry.call = evidence_.shared(std::move(call));
      add_transfer(json, entry, numbers_in(name), cursor);
    } else {
      // A buffer that has wrapped may have lost the first parts of its oldest call.
      add_collective(entry, std::move(call), is_first && dump_.has_wrapped, calls);
    }
    dump_.last = entry;
    dump_.last_group = cursor.group;
  }

  void add_collective(Entry& entry, Call call, bool may_be_cut, Dump::Calls& calls) {
    std::vector<Entry>& entries = calls.track.entries;
    if (!entries.empty() && entry.number < entries.back().number) {
      calls.flaw = "its calls are not numbered in order";
      return;
    }
    if (entries.empty() || entry.number > entries.back().number) {
      if (call.name != "coalesced") entry.call = evidence_.shared(std::move(call));
      if (may_be_cut) first_record_ = entry.record;
      return entries.push_back(entry);
    }
    // A further part of a coalesced call.
    Entry& whole = entries.back();
    whole.state = entry.state;
    whole.sent = whole.expected = -1;
    if (whole.record == first_record_) whole.call = nullptr;
    if (whole.call != nullptr && whole.call->parts.size() < kMostParts) {
      Call joined = *whole.call;
      joined.parts.insert(joined.parts.end(), call.parts.begin(), call.parts.end());
      whole.call = evidence_.shared(std::move(joined));
    }
    entry = whole;
  }

  void add_transfer(Value json, const Entry& entry, const Shape& ends, Cursor& cursor) {
    Dump::Calls& calls = dump_.groups[cursor.group];
    const std::vector<Entry>& entries = calls.track.entries;
    const std::int64_t number = count_in(data_.at(json, "p2p_seq_id"), -1);
    if (number < 0 || (!entries.empty() && entry.number > entries.back().number)) {
      calls.flaw = "this release of PyTorch counts its sends and receives among its collectives";
    }
    std::vector<Transfer>& open = calls.track.transfers;
    if (std::exchange(cursor.transfer_number, number) != number) cursor.batch_start = open.size();
    if (ends.size() == 2 && !dump_.has_wrapped)
      calls.track.all_transfers.push_back({entry, as_rank(ends[1])});
    if (entry.call->name == "coalesced") {
      if (!entry.is_unfinished()) open.resize(std::min(open.size(), cursor.batch_start));
    } else if (entry.is_unfinished() && ends.size() == 2) {
      open.push_back({entry, as_rank(ends[1])});
    } else if (entry.is_unfinished()) {
      dump_.doubt = "in a send or a receive, whose peer is not recorded";
    }
  }

  void add_statuses() {
    const std::span<const Value> items = data_.items(status_);
    for (std::size_t i = 0; i + 1 < items.size(); i += 2) {
      const std::int64_t id = count_in(items[i], 0);
      const std::int64_t enqueued =
          count_in(data_.at(items[i + 1], "last_enqueued_collective"), -1);
      const std::int64_t completed =
          count_in(data_.at(items[i + 1], "last_completed_collective"), -1);
      const auto cursor = cursors_.lower_bound({id, ""});
      if (cursor != cursors_.end() && cursor->first.first == id) {
        // The status counts sends and receives too.
        const std::vector<Entry>& entries = dump_.groups[cursor->second.group].track.entries;
        if (!dump_.is_gloo && cursor->second.transfer_number < 0 && !entries.empty() &&
            enqueued > std::max(completed, entries.back().number)) {
          dump_.doubt = kInUnlistedCall;
        }
      } else if (id == 0 && !dump_.is_gloo && config_of("0").kind != Value::Kind::None &&
                 completed == enqueued) {
        dump_.groups.push_back({.name = "0",
                                .is_default = true,
                                .listed = ranks_in(config_of("0")),
                                .track = {.enqueued = enqueued}});
      } else {
        dump_.most_unlisted = std::max(dump_.most_unlisted, enqueued);
        if (completed < enqueued) dump_.doubt = kInUnlistedCall;
      }
    }
  }

  /// A group's calls end in order, so one that has finished shows that those before it have.
  void close(Track& track) {
    track.made_no_more = true;
    track.has_wrapped = dump_.has_wrapped;
    if (!track.entries.empty()) track.enqueued = track.entries.back().number;
    bool has_finished = false;
    for (auto entry = track.entries.rbegin(); entry != track.entries.rend(); ++entry) {
      if (has_finished) entry->state = CallState::Finished;
      has_finished |= entry->state == CallState::Finished;
    }
    // Without the finished entries, the parts of a finished batch look like unfinished ones.
    if (track.transfers.empty() || has_finished_entry_ || !dump_.has_wrapped) return;
    track.transfers.clear();
    dump_.doubt = "may be in a send or a receive, which a dump of active entries cannot show";
  }

  /// Gloo retires a call that times out like any other. The file's time can still tell, if it was
  /// written just one timeout after the call.
  void note_timeout(std::int64_t written_ns) {
    const std::int64_t late_ns = written_ns - dump_.last.time_ns - dump_.timeout_ns;
    dump_.may_have_timed_out = written_ns > 0 && dump_.last.time_ns > 0 &&
                               late_ns >= -dump_.timeout_ns / 20 && late_ns < kLongestHandlerNs;
  }

  /// Of a coalesced call, whose later parts are not compared.
  static constexpr std::size_t kMostParts = 64;

  PlainData data_;
  Evidence& evidence_;
  Value config_;
  Value status_;
  bool trusts_all_to_all_ = false;
  bool has_finished_entry_ = false;
  std::int64_t first_record_ = -1;
  Dump dump_;
  std::map<std::pair<std::int64_t, std::string>, Cursor> cursors_;
  std::map<std::pair<bool, std::string>, std::size_t> places_;
  std::vector<Frame> frames_;
};

}  // namespace

bool is_dump(std::string_view start) {
  if (start.size() > 1 && start[0] == '\x80' && start[1] >= 2 && start[1] <= 5) return true;
  const std::size_t brace = start.find_first_not_of("\xEF\xBB\xBF \t\r\n[");
  return brace != start.npos && start[brace] == '{' &&
         (start.find("\"pg_config\"") != start.npos || start.find("\"input_sizes\"") != start.npos);
}

Dump read_dump(std::string_view bytes, std::int64_t written_ns, Evidence& evidence) {
  return DumpReader(bytes, evidence).read(written_ns);
}

}  // namespace shardsim::explain
