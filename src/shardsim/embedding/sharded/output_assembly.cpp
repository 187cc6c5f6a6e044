#include "shardsim/embedding/sharded/output_assembly.h"

#include <utility>

namespace shardsim {

std::vector<VectorBlock> output_blocks(const RankModel& model, const KeyedJaggedTensor& batch) {
  std::int64_t pooled_width = 0;
  for (const Lookup& lookup : model.lookups) {
    const TableConfig& table = model.config->tables[lookup.table];
    if (table.pooling != Pooling::None) pooled_width += table.embedding_dim;
  }
  std::vector<VectorBlock> blocks;
  std::int64_t column = 0;
  std::int64_t size = batch.stride() * pooled_width;
  for (const Lookup& lookup : model.lookups) {
    const TableConfig& table = model.config->tables[lookup.table];
    if (table.pooling != Pooling::None) {
      blocks.push_back({column, batch.stride(), table.embedding_dim, pooled_width});
      column += table.embedding_dim;
    } else {
      const auto key = batch.find(lookup.feature);
      const std::int64_t id_count = key ? key->ids.size() : 0;
      blocks.push_back({size, id_count, table.embedding_dim, table.embedding_dim});
      size += id_count * table.embedding_dim;
    }
  }
  return blocks;
}

std::vector<OutputAssembly::Answer> OutputAssembly::pooled_answers() const {
  std::vector<Answer> answers;
  std::vector<bool> is_answered(layout_->block_routes.size());
  answers.reserve(layout_->pieces.size());
  Range ids;
  for (std::int64_t index = 0; index < count_of(layout_->pieces); ++index) {
    const Piece& piece = layout_->pieces[index];
    const PieceCounts sent = input_->sent(index);
    ids = {ids.end, ids.end + sent.ids};
    if (!piece.answers(layout_->rank) || sent.answers == 0) continue;
    const VectorBlock& block = (*blocks_)[piece.lookup];
    const KeyedJaggedTensor::Key& key = input_->keys()[piece.route];
    const std::int64_t width = piece.columns.size();
    Answer answer{.piece = &piece,
                  .move = {.count = block.count,
                           .width = width,
                           .from = {exchange_->answer_offset(index), width},
                           .to = {block.offset + piece.columns.begin, block.stride},
                           .add = true},
                  .vector_count = sent.answers};
    if (layout_->routes->lookups[piece.route].skips_empty_bags(key)) {
      answer.move.count = sent.answers;
      answer.move.to.index = input_->filled_bags().slice({ids.begin, ids.begin + sent.answers});
    } else {
      answer.move.from.index = batch_->inverse_indices().slice(key.inverse);
      answer.repeats_block = is_answered[piece.block];
      is_answered[piece.block] = true;
    }
    answers.push_back(std::move(answer));
  }
  return answers;
}

// Each id has one owner per block, so a block's answers are gathered in one move.
std::vector<OutputAssembly::Answer> OutputAssembly::sequence_answers() const {
  std::vector<Answer> answers;
  Range ids;
  for (const LookupRoute& route : layout_->routes->lookups) {
    const VectorBlock& block = (*blocks_)[route.lookup];
    for (std::size_t first = 0; first < route.pieces.size(); first += route.row_shard_count) {
      const Piece& piece = layout_->pieces[route.pieces[first]];
      ids = {ids.end, ids.end + block.count};
      answers.push_back({&piece,
                         {.count = block.count,
                          .width = piece.columns.size(),
                          .from = {0, 1, input_->vector_offsets().slice(ids)},
                          .to = {block.offset + piece.columns.begin, block.stride}}});
    }
  }
  return answers;
}

MeanDivision OutputAssembly::mean_division(std::int32_t route) const {
  MeanDivision division{.lengths = batch_->lengths().slice(input_->keys()[route].bags)};
  if (const auto& processor = table_of(route).feature_processor) {
    division.max_length = processor->max_length;
  }
  return division;
}

std::vector<VectorMove> OutputAssembly::forward_moves() const {
  // Adding to 0 changes only −0. No sum that starts from 0 gives that, but narrowing can.
  const bool copy_is_sum = model_->config->qcomms.forward_precision == Precision::Fp32;
  std::vector<Answer> answers = layout_->pooled ? pooled_answers() : sequence_answers();
  std::vector<bool> is_begun(layout_->block_routes.size());
  std::vector<VectorMove> moves;
  moves.reserve(answers.size());
  for (Answer& answer : answers) {
    const Piece& piece = *answer.piece;
    const bool has_every_bag = answer.move.count == (*blocks_)[piece.lookup].count;
    if (copy_is_sum && has_every_bag && !is_begun[piece.block]) answer.move.add = false;
    is_begun[piece.block] = true;
    moves.push_back(std::move(answer.move));
  }
  return moves;
}

void OutputAssembly::forward(Stream& stream, const std::vector<VectorMove>& moves,
                             const Tensor<float>& answers, const Tensor<float>& outputs) const {
  std::vector<MeanDivision> means;
  for (std::int32_t route = 0; route < count_of(input_->keys()); ++route) {
    if (table_of(route).pooling != Pooling::Mean) continue;
    const VectorBlock& block = (*blocks_)[layout_->routes->lookups[route].lookup];
    MeanDivision& mean = means.emplace_back(mean_division(route));
    mean.count = block.count;
    mean.width = block.width;
    mean.offset = block.offset;
    mean.stride = block.stride;
    mean.bag_of_vector = batch_->inverse_indices().slice(input_->keys()[route].inverse);
  }
  const ExchangeKernel& kernel = *model_->parts.exchange_kernel;
  kernel.move_vectors(stream, answers, outputs, moves);
  kernel.divide_by_lengths(stream, outputs, means);
}

// Each move runs backwards. Answers to the same bags share one gradient, which is worked out once.
void OutputAssembly::backward(Stream& stream, const Tensor<float>& output_gradients,
                              const Tensor<float>& answer_gradients) const {
  const World averaged_over = layout_->data_parallel ? model_->plan.world : model_->plan.group;
  std::vector<VectorMove> sums;
  std::vector<MeanDivision> means;
  std::vector<VectorMove> copies;
  std::vector<std::int64_t> first_offsets(layout_->block_routes.size());
  bool needs_zeros = !layout_->pooled;
  for (Answer& answer : layout_->pooled ? pooled_answers() : sequence_answers()) {
    const Piece& piece = *answer.piece;
    VectorMove& move = answer.move;
    if (answer.repeats_block) {
      copies.push_back({.count = 1,
                        .width = answer.vector_count * move.width,
                        .from = {.offset = first_offsets[piece.block]},
                        .to = {.offset = move.from.offset}});
      continue;
    }
    first_offsets[piece.block] = move.from.offset;
    if (table_of(piece.route).pooling == Pooling::Mean) {
      MeanDivision& mean = means.emplace_back(mean_division(piece.route));
      mean.count = answer.vector_count;
      mean.bag_of_vector = move.to.index;
      mean.width = move.width;
      mean.offset = move.from.offset;
      mean.stride = move.width;
    }
    std::swap(move.from, move.to);
    move.add = !move.to.index.empty();
    move.clamp =
        table_of(piece.route).optimizer.max_gradient * static_cast<float>(averaged_over.size);
    needs_zeros |= move.add;
    sums.push_back(std::move(move));
  }
  const ExchangeKernel& kernel = *model_->parts.exchange_kernel;
  if (needs_zeros) kernel.fill(stream, answer_gradients, 0);
  kernel.move_vectors(stream, output_gradients, answer_gradients, sums);
  kernel.divide_by_lengths(stream, answer_gradients, means);
  kernel.move_vectors(stream, answer_gradients, answer_gradients, copies);
}

}  // namespace shardsim
