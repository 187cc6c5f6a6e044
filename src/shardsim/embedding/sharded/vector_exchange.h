#pragma once

#include <cstdint>
#include <vector>

#include "shardsim/comm/tensor_collectives.h"
#include "shardsim/embedding/sharded/input_dist.h"
#include "shardsim/embedding/sharded/piece_layout.h"

namespace shardsim {

/// The communicators that vectors travel on. `host` may be null where nothing relays.
struct VectorChannels {
  Communicator* group = nullptr;
  Communicator* host = nullptr;
};

/// How one batch's vectors get from the owners back to its rank, and their gradients the other way.
///
/// One buffer has two parts. The owner's holds what it sends across the group, then what it sends
/// to relays, and lookups read and write it in place. The sender's holds the answers, piece by
/// piece. Where nothing would change a rank's answers to itself on the way, they end the first part
/// and begin the second, which then overlap, and so they never move.
class VectorExchange {
 public:
  /// Places the vectors of `local`'s runs in the owner's buffer.
  VectorExchange(const RankModel& model, const PieceLayout& layout, const InputDist& input,
                 LocalBatch& local, const StepInfo& step);

  [[nodiscard]] std::int64_t buffer_size() const { return sender_range_.end; }
  [[nodiscard]] Tensor<float> owner_part(const Tensor<float>& buffer) const {
    return buffer.slice({0, owner_size()});
  }
  [[nodiscard]] Tensor<float> sender_part(const Tensor<float>& buffer) const {
    return buffer.slice(sender_range_);
  }
  /// Where the answer of a piece starts in the sender's part.
  [[nodiscard]] std::int64_t answer_offset(std::int64_t piece) const {
    return answer_offsets_[piece];
  }

  /// From the owner's part, which it changes, to the sender's.
  void send_outputs(Stream& stream, VectorChannels channels, const Tensor<float>& buffer) const;
  /// From the sender's part to the owner's.
  void send_gradients(Stream& stream, VectorChannels channels, const Tensor<float>& buffer) const;

 private:
  [[nodiscard]] std::int64_t owner_size() const { return direct_size_ + relayed_size_; }
  /// What crosses the group, on the owner's side and on the sender's.
  [[nodiscard]] Range owner_traffic() const { return {0, direct_size_ - kept_size_}; }
  [[nodiscard]] Range sender_traffic() const {
    return {sender_range_.begin + kept_size_, sender_range_.end};
  }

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
  std::int64_t kept_size_ = 0;  ///< Of the overlap.
  Range sender_range_;
  std::vector<std::int64_t> answer_offsets_;
  std::vector<VectorMove> relay_sums_;  ///< From what a relay receives into what it sends on.
};

}  // namespace shardsim
