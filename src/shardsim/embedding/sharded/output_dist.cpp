#include "shardsim/embedding/sharded/output_dist.h"

#include <algorithm>
#include <utility>

namespace shardsim {
namespace {

std::int64_t float_count(const BagRun& run) { return run.vector_count() * run.vector_stride; }

}  // namespace

VectorExchange::VectorExchange(const RankModel& model, const PieceLayout& layout,
                               const InputDist& input, LocalBatch& local, const StepInfo& step)
    : model_(&model), step_(step), is_local_(layout.data_parallel), has_relays_(layout.has_relays) {
  const QuantizedCommsConfig& qcomms = model.config->qcomms;
  // Routing may have placed the vectors of sequence lookups already, in the order of the pieces.
  const bool keeps_own = is_local_ || ((layout.pooled || input.is_whole()) && !has_relays_ &&
                                       qcomms.forward_precision == Precision::Fp32 &&
                                       qcomms.backward_precision == Precision::Fp32);
  const auto is_kept = [&](Rank peer) { return keeps_own && peer == layout.rank; };

  for (const bool kept : {false, true}) {
    for (LocalRun& run : local.runs) {
      const Piece& piece = layout.held_piece(run.held);
      if (is_kept(run.sender) != kept || !piece.answers(run.sender)) continue;
      run.bags.vector_offset = direct_size_;
      direct_size_ += float_count(run.bags);
      if (kept) {
        kept_size_ += float_count(run.bags);
      } else {
        add_segment(group_splits_.send, run.sender, piece.table, float_count(run.bags));
      }
    }
  }
  if (has_relays_) place_relayed(layout, local);

  std::int64_t kept_end = 0;
  std::int64_t received_end = kept_size_;
  answer_offsets_.resize(layout.pieces.size());
  for (std::int64_t index = 0; index < count_of(layout.pieces); ++index) {
    const Piece& piece = layout.pieces[index];
    if (!piece.answers(layout.rank)) continue;
    const std::int64_t size = input.sent(index).answers * piece.columns.size();
    std::int64_t& end = is_kept(piece.owner) ? kept_end : received_end;
    answer_offsets_[index] = std::exchange(end, end + size);
    if (!is_kept(piece.owner)) add_segment(group_splits_.receive, piece.owner, piece.table, size);
  }
  require_size("answers of a rank to itself", kept_size_, kept_end);
  sender_range_ = {owner_size() - kept_size_, owner_size() - kept_size_ + received_end};
}

void VectorExchange::place_relayed(const PieceLayout& layout, LocalBatch& local) {
  const auto run_of = [&](Rank source, std::int32_t held) -> BagRun& {
    const auto key_of = [](const LocalRun& run) { return std::pair(run.sender, run.held); };
    return std::ranges::lower_bound(local.runs, std::pair(source, held), {}, key_of)->bags;
  };
  // The runs that this rank relays still point at where their sums go.
  std::vector<bool> has_first_term(layout.held.size());
  std::int64_t received_size = 0;
  for (const RelayPartner& partner : layout.relay_partners) {
    const Piece& piece = layout.held_piece(partner.held);
    for (Rank source = piece.row_shard; source < layout.rank_count; source += piece.relay_count) {
      const BagRun& run = run_of(source, partner.held);
      relay_sums_.push_back({.count = 1,
                             .width = float_count(run),
                             .from = {.offset = received_size},
                             .to = {.offset = run.vector_offset},
                             .add = has_first_term[partner.held]});
      received_size += float_count(run);
      add_segment(host_splits_.receive, partner.host_rank, piece.table, float_count(run));
    }
    has_first_term[partner.held] = true;
  }
  for (const RelayPartner& partner : layout.relay_partners) {
    const Piece& piece = layout.held_piece(partner.held);
    for (Rank source = partner.row_shard; source < layout.rank_count; source += piece.relay_count) {
      BagRun& run = run_of(source, partner.held);
      run.vector_offset = owner_size();
      relayed_size_ += float_count(run);
      add_segment(host_splits_.send, partner.host_rank, piece.table, float_count(run));
    }
  }
}

void VectorExchange::exchange(Stream& stream, Communicator& group, const char* label, Codec codec,
                              const Tensor<float>& send, const Tensor<float>& receive,
                              Splits splits) const {
  const CollectiveName name = model_->collective(label, step_);
  if (codec.precision == Precision::Fp32) {
    all_to_all(stream, group, name, ElementType::Fp32, send.region(), receive.region(),
               std::move(splits));
    return;
  }
  const ExchangeKernel& kernel = *model_->parts.exchange_kernel;
  const Tensor<std::uint16_t> narrow_send(stream, send.size(), label);
  const Tensor<std::uint16_t> narrow_receive(stream, receive.size(), label);
  kernel.narrow(stream, codec, send, narrow_send);
  all_to_all(stream, group, name,
             codec.precision == Precision::Fp16 ? ElementType::Fp16 : ElementType::Bf16,
             narrow_send.region(), narrow_receive.region(), std::move(splits));
  kernel.widen(stream, codec, narrow_receive, receive);
}

void VectorExchange::send_outputs(Stream& stream, VectorChannels channels,
                                  const Tensor<float>& buffer) const {
  if (is_local_) return;
  const QuantizedCommsConfig& qcomms = model_->config->qcomms;
  const Codec codec{qcomms.forward_precision, qcomms.forward_loss_scale};
  const Tensor<float> direct = buffer.slice(owner_traffic());
  if (has_relays_) {
    const Tensor<float> terms(stream, total_of(host_splits_.receive), "outputs within the host");
    exchange(stream, *channels.host, "outputs within the host", codec,
             buffer.slice({direct_size_, owner_size()}), terms, host_splits_);
    model_->parts.exchange_kernel->move_vectors(stream, terms, direct, relay_sums_);
  }
  exchange(stream, *channels.group, "outputs", codec, direct, buffer.slice(sender_traffic()),
           group_splits_);
}

void VectorExchange::send_gradients(Stream& stream, VectorChannels channels,
                                    const Tensor<float>& buffer) const {
  if (is_local_) return;
  const QuantizedCommsConfig& qcomms = model_->config->qcomms;
  const Codec codec{qcomms.backward_precision, qcomms.backward_loss_scale};
  const Tensor<float> direct = buffer.slice(owner_traffic());
  exchange(stream, *channels.group, "gradients", codec, buffer.slice(sender_traffic()), direct,
           group_splits_.reversed());
  if (has_relays_) {
    std::vector<VectorMove> copies = relay_sums_;
    for (VectorMove& copy : copies) {
      std::swap(copy.from, copy.to);
      copy.add = false;
    }
    const Tensor<float> terms(stream, total_of(host_splits_.receive), "gradients within the host");
    model_->parts.exchange_kernel->move_vectors(stream, direct, terms, copies);
    exchange(stream, *channels.host, "gradients within the host", codec, terms,
             buffer.slice({direct_size_, owner_size()}), host_splits_.reversed());
  }
}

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
  answers.reserve(layout_->block_routes.size());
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
      VectorPlaces from{exchange_->answer_offset(route.pieces[first]), piece.columns.size()};
      if (!input_->is_whole()) from = {0, 1, input_->vector_offsets().slice(ids)};
      answers.push_back({&piece,
                         {.count = block.count,
                          .width = piece.columns.size(),
                          .from = std::move(from),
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
  bool needs_zeros = !layout_->pooled && !input_->is_whole();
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
