#pragma once

#include <cstdint>
#include <vector>

#include "shardsim/comm/tensor_collectives.h"
#include "shardsim/embedding/embeddings.h"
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

/// Where each lookup's output goes, for this batch.
[[nodiscard]] std::vector<VectorBlock> output_blocks(const RankModel& model,
                                                     const KeyedJaggedTensor& batch);

/// At a batch's own rank, turns the answers of a layout's pieces into outputs, and the gradients of
/// outputs into those of the answers.
class OutputAssembly {
 public:
  OutputAssembly(const RankModel& model, const PieceLayout& layout, const InputDist& input,
                 const VectorExchange& exchange, const KeyedJaggedTensor& batch,
                 const std::vector<VectorBlock>& blocks)
      : model_(&model),
        layout_(&layout),
        input_(&input),
        exchange_(&exchange),
        batch_(&batch),
        blocks_(&blocks) {}

  /// They add the answers up in rank order. The outputs must start as zeros wherever no move
  /// replaces them, and no two moves replace the same.
  [[nodiscard]] std::vector<VectorMove> forward_moves() const;
  /// Makes those moves. A mean is divided here, once, since no owner sees whole bags.
  void forward(Stream& stream, const std::vector<VectorMove>& moves, const Tensor<float>& answers,
               const Tensor<float>& outputs) const;
  void backward(Stream& stream, const Tensor<float>& output_gradients,
                const Tensor<float>& answer_gradients) const;

 private:
  /// An answering piece: the move from its answer to its part of the outputs.
  struct Answer {
    const Piece* piece = nullptr;
    VectorMove move;
    std::int64_t vector_count = 0;
    bool repeats_block = false;  ///< It answers the same bags as an earlier piece of its block.
  };

  [[nodiscard]] std::vector<Answer> pooled_answers() const;
  [[nodiscard]] std::vector<Answer> sequence_answers() const;
  [[nodiscard]] MeanDivision mean_division(std::int32_t route) const;
  [[nodiscard]] const TableConfig& table_of(std::int32_t route) const {
    return layout_->routes->lookups[route].table;
  }

  const RankModel* model_;
  const PieceLayout* layout_;
  const InputDist* input_;
  const VectorExchange* exchange_;
  const KeyedJaggedTensor* batch_;
  const std::vector<VectorBlock>* blocks_;
};

}  // namespace shardsim
