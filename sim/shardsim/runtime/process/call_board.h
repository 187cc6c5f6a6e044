#pragma once

#include <functional>
#include <list>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "shardsim/runtime/hang.h"
#include "shardsim/runtime/process/call.h"
#include "shardsim/runtime/stream_queue.h"

namespace shardsim::sim::runtime {

class CallBoard;

/// Calls that a stream starts together: one collective, or a batch of sends and receives.
struct Operation final : JointWork {
  Operation(CallBoard& its_board, std::vector<Call> its_calls, StreamQueue& its_queue)
      : board(its_board), calls(std::move(its_calls)), queue(its_queue) {}

  void enqueued(const WorkStamp& /*stamp*/, const VectorClock& /*clock*/) override {}
  void arrive(StreamQueue& /*queue*/) override;

  [[nodiscard]] bool is_complete() const { return queue.has_passed(position); }

  CallBoard& board;
  std::vector<Call> calls;
  StreamQueue& queue;
  std::int64_t position = 0;
  std::vector<Delivery> deliveries;  ///< By call.
  std::int64_t source = -1;          ///< The member that a receive was from.
  std::size_t open_count = 0;
  std::int64_t end_ns = 0;
};

/// Where the calls of one world's processes meet. Sides that do not match stay there for good.
class CallBoard {
 public:
  /// `on_complete` is told the rank of each operation that has ended.
  CallBoard(RunState& run, std::function<void(Rank)> on_complete)
      : run_(run), on_complete_(std::move(on_complete)), creations_(run.options.world.size) {}

  /// Enqueues the calls on the rank's stream for their group and `lane`.
  [[nodiscard]] std::shared_ptr<Operation> issue(Host& host, std::vector<Call> calls,
                                                 const std::string& lane);
  void arrive(Operation& operation);
  /// The rank has called new_group, which all ranks must do alike.
  void note_creation(std::vector<Rank> members, SourcePlace place);

  [[nodiscard]] bool has_mismatch() const { return has_mismatch_; }
  /// The likeliest cause first: groups that were made differently, then calls that differ.
  /// `has_ended` says whether a rank will make no more calls.
  [[nodiscard]] std::optional<RuntimeFailure> first_mismatch(
      const std::function<bool(Rank)>& has_ended) const;
  /// The calls that wait for a rank, and the places of those who wait.
  [[nodiscard]] std::vector<Stall> stalls(std::vector<SourcePlace>& places) const;
  /// Adds the first collective in which ranks met from different lines, which is often where they
  /// lost step.
  void add_divergence(RuntimeFailure& failure) const;
  /// A message if two ranks met from different lines, each of which the other runs too.
  [[nodiscard]] std::string crossed_calls() const;
  /// Puts the open calls on the timeline as unfinished.
  void record_unfinished() const;

 private:
  struct Meeting {
    std::vector<Operation*> operations;  ///< By member, for the open collective.
    std::size_t arrival_count = 0;
    std::int64_t number = 0;  ///< The call that makes the group is its call 0.

    [[nodiscard]] std::vector<const Call*> sides() const;
  };
  struct OpenPair {
    Operation* operation;
    std::size_t index;

    [[nodiscard]] const Call& call() const { return operation->calls[index]; }
  };
  struct Creation {
    std::vector<Rank> members;
    SourcePlace place;
  };
  struct Divergence {
    std::string title;
    std::vector<SourcePlace> places;
  };

  void arrive_at_collective(Operation& operation);
  void arrive_at_pair(OpenPair own);
  void note_places(const Meeting& meeting);
  void end_call(Operation& operation, std::int64_t end_ns, std::int64_t collective);
  [[nodiscard]] std::optional<RuntimeFailure> unequal_creations(
      const std::function<bool(Rank)>& has_ended) const;

  RunState& run_;
  std::function<void(Rank)> on_complete_;
  std::map<std::pair<Rank, std::string>, std::shared_ptr<StreamQueue>> streams_;
  std::set<std::string> labels_;
  std::map<std::string, Meeting> meetings_;
  std::list<OpenPair> open_pairs_;
  std::optional<RuntimeFailure> pair_mismatch_;
  bool has_mismatch_ = false;
  std::vector<std::vector<Creation>> creations_;  ///< By rank.
  std::vector<Divergence> divergences_;           ///< The first of each set of lines.
  std::set<std::pair<Rank, std::string>> visited_places_;
};

}  // namespace shardsim::sim::runtime
