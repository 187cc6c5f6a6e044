#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "shardsim/comm/communicator.h"
#include "shardsim/device/keyed_jagged_tensor.h"
#include "shardsim/embedding/local_batch.h"
#include "shardsim/embedding/sharded/piece_layout.h"

namespace shardsim {

/// One batch on its way from its rank to the owners of its pieces. The steps are apart
/// because the last needs sizes on the host, which a pipeline waits for as late as it can.
class InputDist {
 public:
  /// Enqueues the routing. Throws InputError if the batch lacks a feature or its weights.
  InputDist(Stream& stream, const RankModel& model, const PieceLayout& layout,
            const KeyedJaggedTensor& batch, const StepInfo& step);

  /// Tells each owner how many bags and ids are coming.
  void start_splits(Stream& stream, Communicator& group);
  /// Blocks the host until the splits are in.
  void finish_splits();
  /// Enqueues the exchange of the bags. The runs of the result are by source and then by held
  /// piece, less those left out, and their vectors are not yet placed.
  [[nodiscard]] std::shared_ptr<LocalBatch> exchange_ids(Stream& stream, Communicator& group);

  /// The batch's key for each route.
  [[nodiscard]] const std::vector<KeyedJaggedTensor::Key>& keys() const { return keys_; }
  /// Whether each piece is known to get all of its key, in order. There are no `vector_offsets`
  /// then.
  [[nodiscard]] bool is_whole() const { return is_whole_; }
  /// Known after `finish_splits`.
  [[nodiscard]] PieceCounts sent(std::int64_t piece) const {
    return PieceCounts::read(sent_counts_, piece);
  }
  [[nodiscard]] const Tensor<std::int64_t>& filled_bags() const { return routed_.filled_bags; }
  [[nodiscard]] const Tensor<std::int64_t>& vector_offsets() const {
    return routed_.vector_offsets;
  }
  [[nodiscard]] const Tensor<std::int64_t>& replaced_ids() const { return routed_.replaced_ids; }
  void record_stream(Stream& stream) const;

 private:
  /// Then nothing need be exchanged, or waited for.
  [[nodiscard]] bool stays_whole() const { return is_whole_ && layout_->rank_count == 1; }
  /// Whether the piece has no ids and needs no answer, so that neither side spends anything on it.
  [[nodiscard]] bool is_left_out(const Piece& piece, const PieceCounts& counts) const;

  const RankModel* model_;
  const PieceLayout* layout_;
  StepInfo step_;
  std::vector<KeyedJaggedTensor::Key> keys_;
  bool is_whole_ = true;
  RoutedIds routed_;
  Download<std::int64_t> sent_download_;
  Download<std::int64_t> arriving_download_;
  std::vector<std::int64_t> sent_counts_;
  std::vector<std::int64_t> arriving_counts_;
};

}  // namespace shardsim
