#pragma once

#include <cstdint>
#include <vector>

#include "shardsim/comm/tensor_collectives.h"
#include "shardsim/sharded/input_dist.h"
#include "shardsim/sharded/piece_layout.h"

namespace shardsim {

/// The communicators that vectors travel on. `host` may be null where nothing relays.
struct VectorChannels {
  Communicator* group = nullptr;
  Communicator* host = nullptr;
};

/// How one batch's vectors get from the owners back to its rank, and their gradients the other way.
///
/// An owner's buffer holds what it sends across the group, then what it sends to relays. A sender's
/// holds the answers, piece by piece. Lookups read and write the first in place.
class VectorExchange {
 public:
  /// Places the vectors of `local`'s runs in the owner's buffer.
  VectorExchange(const RankModel& model, const PieceLayout& layout, const InputDist& input,
                 LocalBatch& local, const StepInfo& step);

  [[nodiscard]] std::int64_t owner_size() const { return direct_size_ + relayed_size_; }
  [[nodiscard]] std::int64_t sender_size() const { return total_of(group_splits_.receive); }

  /// From an owner's buffer, which it changes, to a sender's.
  [[nodiscard]] Tensor<float> send_outputs(Stream& stream, VectorChannels channels,
                                           const Tensor<float>& partial_outputs) const;
  /// From a sender's buffer to an owner's.
  [[nodiscard]] Tensor<float> send_gradients(Stream& stream, VectorChannels channels,
                                             const Tensor<float>& gradients) const;

 private:
  void place_relayed(const PieceLayout& layout, LocalBatch& local);
  void exchange(Stream& stream, Communicator& group, const char* label, Codec codec,
                const Tensor<float>& send, const Tensor<float>& receive, Splits splits) const;

  const RankModel* model_;
  StepInfo step_;
  bool is_local_;
  bool has_relays_;
  Splits group_splits_;
  Splits host_splits_;
  std::int64_t direct_size_ = 0;
  std::int64_t relayed_size_ = 0;
  std::vector<VectorMove> relay_sums_;  ///< From what a relay receives into what it sends on.
};

}  // namespace shardsim
