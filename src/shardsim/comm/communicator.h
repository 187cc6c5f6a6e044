#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "shardsim/core/error.h"
#include "shardsim/core/index.h"
#include "shardsim/device/device.h"

namespace shardsim {

enum class CollectiveKind : std::uint8_t { AllToAll, AllGather, AllReduce, Broadcast, Barrier };

enum class ElementType : std::uint8_t { Byte, Int32, Int64, Fp16, Bf16, Fp32, Fp64 };

[[nodiscard]] std::size_t size_bytes_of(ElementType type);

/// Consecutive elements of a buffer that go to, or come from, one member of the group.
struct Segment {
  Rank peer = 0;
  std::int32_t table = -1;  ///< Position in Collective::table_names, if they belong to one.
  std::int64_t count = 0;
};

/// One member's side of a collective.
///
/// | kind      | send                        | receive                                            |
/// |-----------|-----------------------------|----------------------------------------------------|
/// | AllToAll  | `send_segments`, end to end | `receive_segments`, end to end                     |
/// | AllGather | all of it, to every member  | `receive_segments`, end to end                     |
/// | AllReduce | all of it                   | the sum in rank order; as long, and may be `send`  |
/// | Broadcast | all of it, on `root` alone  | the root's elements; on the root it may be `send`  |
/// | Barrier   | nothing                     | nothing                                            |
///
/// Segments are listed by ascending peer; a peer may have several or none. Members must agree on
/// kind, label, type and root, and each pair on the total for each table.
struct Collective {
  CollectiveKind kind = CollectiveKind::Barrier;
  const char* label = "";
  std::int64_t step = -1;  ///< For findings; -1 outside a step.
  ElementType type = ElementType::Byte;
  Region send;
  Region receive;
  std::vector<Segment> send_segments;
  std::vector<Segment> receive_segments;
  Rank root = 0;
  std::shared_ptr<const std::vector<std::string>> table_names;
};

/// Two members disagree about a collective. No payload has moved.
class CollectiveMismatchError : public InvariantError {
 public:
  CollectiveMismatchError(const std::string& message, std::vector<Rank> ranks, std::int64_t step,
                          std::string table);

  /// The pair, as the world numbers them.
  [[nodiscard]] const std::vector<Rank>& ranks() const { return ranks_; }
  [[nodiscard]] std::int64_t step() const { return step_; }
  /// Empty if the disagreement is not about one table.
  [[nodiscard]] const std::string& table() const { return table_; }

 private:
  std::vector<Rank> ranks_;
  std::int64_t step_;
  std::string table_;
};

/// A rank died or stalled. The message names it, its last collective and who was left waiting.
class RankLostError : public std::runtime_error {
 public:
  RankLostError(const std::string& message, std::vector<Rank> ranks, std::int64_t step);

  /// The lost ranks, as the world numbers them.
  [[nodiscard]] const std::vector<Rank>& ranks() const { return ranks_; }
  [[nodiscard]] std::int64_t step() const { return step_; }

 private:
  std::vector<Rank> ranks_;
  std::int64_t step_;
};

/// A group of ranks. All members enqueue the same collectives in the same order, and order those of
/// one communicator among themselves; collectives that overlap on two streams need two.
class Communicator {
 public:
  virtual ~Communicator() = default;

  /// This member's number in the group.
  [[nodiscard]] virtual Rank rank() const = 0;
  [[nodiscard]] virtual std::int32_t size() const = 0;

  /// Enqueues the collective as work that reads `send` and writes `receive`. The work stays valid
  /// if the communicator is destroyed first.
  virtual void enqueue(Stream& stream, Collective collective) = 0;

  /// A new communicator over `members`, which ascend and include this rank. All of them, and only
  /// they, call this, in the same order and with the same arguments. `name` shows in findings.
  [[nodiscard]] virtual std::unique_ptr<Communicator> subgroup(const std::vector<Rank>& members,
                                                               const std::string& name) = 0;
};

/// A world of one rank, whose collectives are copies.
[[nodiscard]] std::unique_ptr<Communicator> make_single_rank_communicator();

/// One step of an all-reduce: adds `terms` to `sums`, element by element. Each sum is rounded to
/// `type`, and integers wrap.
void add_elements(ElementType type, std::byte* sums, const std::byte* terms,
                  std::size_t size_bytes);

}  // namespace shardsim
