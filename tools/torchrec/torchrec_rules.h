#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "tools/torchrec/torchrec_job.h"

// What is known of TorchRec: where it goes wrong, and what nobody has tried on it.
namespace shardsim::sim::targets {

/// The version on which the rules were confirmed.
inline constexpr std::string_view kTorchRecTitle = "TorchRec 1.9.2";

enum class Effect : std::uint8_t {
  Fails,           ///< It raises an error, crashes or hangs.
  AnswersWrongly,  ///< It goes on with wrong values.
  Unchecked,       ///< Nobody has confirmed it either way.
};

struct PeerRule {
  std::string_view id;  ///< For a fault, also the folder of the smallest scenario that confirms it.
  Effect effect;
  std::string_view reason;  ///< "{}" stands for the tables that `others` gives.
  std::string_view advice;  ///< A fault's workaround, or what would answer the question.
  bool (*holds)(const JobTable&) = nullptr;
  /// For a rule about several tables. It holds only if there are any.
  std::vector<TypedTable> (*others)(const JobTable&) = nullptr;
  /// For a rule about batch sizes, and one about ids. It holds only if there is such a step.
  FirstStep (*step_by_sizes)(const JobTable&) = nullptr;
  FirstStep (*step_by_ids)(const JobTable&) = nullptr;
  /// In place of those above. One copy of the pool is cut over `rank_count` ranks.
  bool (*holds_for_pool)(const PoolConfig&, std::int32_t rank_count) = nullptr;
  bool is_cpu_only = false;    ///< A job on GPUs does not run the faulty code.
  bool spares_target = false;  ///< shardsim prepares a target's batches, and avoids it.
  bool is_about_job = false;   ///< It is reported once, and names no table.
};

/// Each was confirmed on the real library.
[[nodiscard]] std::span<const PeerRule> torchrec_faults();

/// Combinations of confirmed features that the real target cannot run or judge.
[[nodiscard]] std::span<const PeerRule> unconfirmed_combinations();

/// A feature or key that was never confirmed on the real library.
struct Unconfirmed {
  std::string id;
  std::string reason;
  std::string_view advice;
};

/// Every need and every key is unconfirmed until it is listed as confirmed.
[[nodiscard]] std::vector<Unconfirmed> unconfirmed_in(const PlannedCase& planned);
[[nodiscard]] std::vector<Unconfirmed> unconfirmed_in(const PlannedTable& table);
/// What a run that loads a checkpoint has.
[[nodiscard]] Unconfirmed unconfirmed_checkpoint();

}  // namespace shardsim::sim::targets
