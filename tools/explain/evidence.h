#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "shardsim/checks/verdict.h"
#include "shardsim/runtime/hang.h"
#include "shardsim/runtime/process/call.h"

// What a job's dumps and logs say about each rank's calls, whatever their form.
namespace shardsim::explain {

using sim::SourcePlace;
using sim::runtime::Call;

enum class CallState : std::uint8_t {
  Finished,
  Retired,  ///< By gloo, which does not record whether it finished or failed.
  Queued,
  Started,
};

/// One rank's side of a call.
struct Entry {
  std::int64_t number = 0;             ///< In its group, from 1.
  std::int64_t record = 0;             ///< Among all the rank's calls.
  std::int64_t time_ns = 0;            ///< 0 if it is not known.
  const Call* call = nullptr;          ///< What members must agree on. Null if it is not known.
  const SourcePlace* place = nullptr;  ///< Null if it is not known.
  std::int64_t sent = -1;              ///< Elements of an all-to-all, if they can be trusted.
  std::int64_t expected = -1;          ///< Also those of an all-gather's output.
  /// The same by member, those sent first. Only the list form has them.
  const std::vector<std::int64_t>* by_peer = nullptr;
  std::optional<bool> is_root;  ///< Only a gather and a scatter show it.
  CallState state = CallState::Queued;

  [[nodiscard]] bool is_unfinished() const { return state >= CallState::Queued; }
};

/// A send or a receive.
struct Transfer {
  Entry entry;
  Rank peer = 0;  ///< In the group.
};

/// One rank's calls in one group.
struct Track {
  std::vector<Entry> entries;           ///< The dump's collectives, by number.
  std::optional<Entry> logged;          ///< The first call that a log gives as unfinished.
  std::vector<Transfer> transfers;      ///< Those that have not finished.
  std::vector<Transfer> all_transfers;  ///< Empty if the dump has wrapped.
  bool has_wrapped = false;
  std::int64_t enqueued = 0;  ///< The rank made at least this many calls.
  bool made_no_more = false;
  std::int64_t timeout_ns = 0;     ///< 0 without a dump.
  std::int32_t restart_count = 0;  ///< How often the group was made anew under its name.

  [[nodiscard]] const Entry* find(std::int64_t number) const;
};

struct Group {
  std::string name;   ///< PyTorch's. Empty if the evidence has none.
  std::string title;  ///< Such as "the default group".
  bool is_gloo = false;
  bool is_default = false;
  std::vector<Rank> listed;     ///< By rank in the group. Empty if the evidence has no list.
  std::int64_t least_size = 0;  ///< From the shapes of its gathers.
  std::string flaw;             ///< Why its ranks' calls cannot be compared, if so.
  std::map<Rank, Track> tracks;
};

struct RankEvidence {
  /// By `Group::is_gloo`, if the rank has that recorder's dump: the most calls that it can have
  /// made in a group of which the dump has no entry.
  std::array<std::optional<std::int64_t>, 2> most_unlisted;
  Entry last;                          ///< The last call in its dumps.
  Group* last_group = nullptr;         ///< Null if they have none.
  const SourcePlace* place = nullptr;  ///< Of a traceback in its log.
  /// Why it may be waiting for others, though no entry shows it. It follows "rank 3: ".
  std::string doubt;
  bool may_have_timed_out = false;  ///< Its gloo dump was written one timeout after its last call.
  bool failed_in_call = false;      ///< In its last one, as far as is known.
  std::string error;            ///< How it ended by its own fault, such as "raised KeyError: 3".
  bool outlived_error = false;  ///< A call of its own failed afterwards.
  std::string echo;             ///< The type of one that was not its own fault.
};

struct Frame {
  std::string_view function;
  std::string_view file;
  std::int64_t line = 0;
};

struct Evidence {
  std::map<std::string, Group> groups;
  std::map<Rank, RankEvidence> ranks;  ///< Those that left any.
  Rank least_world_size = 0;
  bool is_world_certain = false;
  std::int64_t dump_count = 0;
  std::int64_t log_count = 0;
  bool has_wrapped = false;
  bool lacks_dtypes = false;
  bool has_group_of_one = false;          ///< Among gloo's.
  bool has_unrecorded_transfers = false;  ///< The job sends and receives through gloo.
  /// What TORCH_DISTRIBUTED_DEBUG=DETAIL found, by rank.
  std::map<Rank, Entry> fingerprints;
  sim::runtime::Stall monitored_barrier;
  std::set<std::string> symptoms;      ///< Such as "signs of a timeout".
  std::string failure_line;            ///< The first in a log that tells of a failure of any kind.
  std::vector<sim::Finding> reported;  ///< Faults that a log states outright.
  std::vector<sim::Unchecked> gaps;    ///< Any of them keeps the job from being cleared.
  std::string script;                  ///< Empty if no frame names it.
  bool spawns = false;
  std::deque<std::vector<std::int64_t>> peer_counts;  ///< What `Entry::by_peer` points to.

  /// One copy serves all equal calls, so that they compare by address.
  [[nodiscard]] const Call* shared(Call call);
  /// The user's line, from frames with the innermost first. Null if they have none.
  [[nodiscard]] const SourcePlace* place_of(std::span<const Frame> frames);
  /// Makes it if need be. The default group's `name` does not matter.
  Group& group(bool is_gloo, bool is_default, const std::string& name, std::vector<Rank> listed);
  RankEvidence& rank(Rank rank);
  /// Only the first of each kind is kept.
  void note_gap(const std::string& kind, std::string message);

  /// Ascending. Without a list, a subgroup's are the ranks that mention it.
  [[nodiscard]] std::vector<Rank> members_of(const Group& group) const;
  /// Whether no rank that left no trace in the group can belong to it.
  [[nodiscard]] bool knows_members_of(const Group& group) const;

 private:
  std::size_t deepest_stack_ = 0;
  std::unordered_map<std::string, Call> calls_;
  std::unordered_map<std::string, SourcePlace> places_;
};

/// A call on tensors of one dtype. `shape` is what members must share, if anything.
[[nodiscard]] sim::runtime::CallPart part_of(std::string_view c10_dtype,
                                             std::optional<std::vector<std::int64_t>> shape);

/// The peer's rank in the world, if the evidence has it.
[[nodiscard]] std::optional<Rank> peer_of(const Transfer& transfer, const Group& group);
/// Such as: send of float32[4].
[[nodiscard]] std::string describe(const Transfer& transfer);

/// Such a call may end on some members before the others have made it.
[[nodiscard]] bool has_root(const Call& call);

/// Such as: all_reduce of float32[4], call 7 of the default group.
[[nodiscard]] std::string describe(const Entry& entry, const Group& group);
[[nodiscard]] SourcePlace place_on(Rank rank, const SourcePlace* place);

}  // namespace shardsim::explain
