#include "shardsim/embedding/sharded/vector_exchange.h"

#include <utility>

namespace shardsim {
namespace {

std::int64_t float_count(const BagRun& run) { return run.vector_count() * run.vector_stride; }

}  // namespace

VectorExchange::VectorExchange(const RankModel& model, const PieceLayout& layout,
                               const InputDist& input, LocalBatch& local, const StepInfo& step)
    : model_(&model), step_(step), is_local_(layout.data_parallel), has_relays_(layout.has_relays) {
  const QuantizedCommsConfig& qcomms = model.config->qcomms;
  // Routing has placed the vectors of sequence lookups already, in the order of the pieces.
  const bool keeps_own =
      is_local_ || (layout.pooled && !has_relays_ && qcomms.forward_precision == Precision::Fp32 &&
                    qcomms.backward_precision == Precision::Fp32);
  const auto is_kept = [&](Rank peer) { return keeps_own && peer == layout.rank; };

  for (const bool kept : {false, true}) {
    for (Rank source = 0; source < layout.rank_count; ++source) {
      for (std::int64_t held = 0; is_kept(source) == kept && held < layout.held.size(); ++held) {
        const Piece& piece = layout.held_piece(held);
        if (!piece.answers(source)) continue;
        BagRun& run = local.runs[source * layout.held.size() + held].bags;
        run.vector_offset = direct_size_;
        direct_size_ += float_count(run);
        if (kept) {
          kept_size_ += float_count(run);
        } else {
          add_segment(group_splits_.send, source, piece.table, float_count(run));
        }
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
    return local.runs[source * layout.held.size() + held].bags;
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

}  // namespace shardsim
