#pragma once

#include "shardsim/embedding/embeddings.h"
#include "shardsim/embedding/sharded/input_dist.h"
#include "shardsim/embedding/sharded/piece_layout.h"
#include "shardsim/embedding/sharded/vector_exchange.h"

namespace shardsim {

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
