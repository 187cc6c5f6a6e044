#include "shardsim/embedding/sharded/input_dist.h"

#include "shardsim/core/tuning.h"

#include <fmt/core.h>

namespace shardsim {
namespace {

KeyedJaggedTensor::Key key_for(const LookupRoute& route, const KeyedJaggedTensor& batch) {
  const auto key = batch.find(route.feature);
  if (!key) {
    if (batch.stride() == 0) return {.name = route.feature};
    throw InputError(
        fmt::format(R"(the batch has no feature "{}", which table "{}" reads)", route.feature,
                    route.table.name),
        "Add the feature, with empty bags if need be, or fix the table's feature_names.");
  }
  const bool reads_weights = route.table.weighted && !route.table.feature_processor;
  if (reads_weights && key->ids.size() > 0 && batch.weights().empty()) {
    throw InputError(
        fmt::format(R"(table "{}" is weighted, but the batch has no weights)", route.table.name),
        "Give one weight for each id, or set the table's weighted = false.");
  }
  return *key;
}

}  // namespace

InputDist::InputDist(Stream& stream, const RankModel& model, const PieceLayout& layout,
                     const KeyedJaggedTensor& batch, const StepInfo& step)
    : model_(&model), layout_(&layout), step_(step) {
  std::int64_t bag_count = 0;
  std::int64_t id_count = 0;
  bool skips_empty_bags = false;
  for (const LookupRoute& route : layout.routes->lookups) {
    const KeyedJaggedTensor::Key& key = keys_.emplace_back(key_for(route, batch));
    bag_count += key.bags.size() * count_of(route.pieces);
    id_count += key.ids.size() * (count_of(route.pieces) / route.row_shard_count);
    skips_empty_bags |= route.skips_empty_bags(key);
    is_whole_ = is_whole_ && route.sends_whole(key);
  }
  routed_.counts = {stream, PieceCounts::kSize * count_of(layout.pieces), "routed counts"};
  routed_.lengths = {stream, bag_count, "routed lengths"};
  routed_.ids = {stream, id_count, "routed ids"};
  routed_.replaced_ids = {stream, count_of(keys_), "replaced ids"};
  if (layout.has_weights) routed_.weights = {stream, id_count, "routed weights"};
  if (stays_whole()) routed_.offsets = {stream, bag_count + 1, "offsets"};
  if (!layout.pooled && !is_whole_) routed_.vector_offsets = {stream, id_count, "vector offsets"};
  if (skips_empty_bags) routed_.filled_bags = {stream, id_count, "filled bags"};
  model.parts.route_kernel->route(stream, layout.routes, batch, keys_, step, routed_);
}

void InputDist::record_stream(Stream& stream) const {
  routed_.lengths.record_stream(stream);
  routed_.ids.record_stream(stream);
  routed_.weights.record_stream(stream);
  routed_.vector_offsets.record_stream(stream);
  routed_.filled_bags.record_stream(stream);
}

void InputDist::start_splits(Stream& stream, Communicator& group) {
  if (stays_whole()) return;
  Splits splits;
  splits.send.reserve(layout_->pieces.size());
  splits.receive.reserve(layout_->rank_count * layout_->held.size());
  for (const Piece& piece : layout_->pieces) {
    add_segment(splits.send, piece.owner, piece.table, PieceCounts::kSize);
  }
  for (Rank source = 0; source < layout_->rank_count; ++source) {
    for (std::int64_t held = 0; held < layout_->held.size(); ++held) {
      add_segment(splits.receive, source, layout_->held_piece(held).table, PieceCounts::kSize);
    }
  }
  const auto arriving = all_to_all(stream, group, model_->collective("splits", step_),
                                   routed_.counts, std::move(splits));
  if (!is_whole_) sent_download_ = {stream, routed_.counts};
  arriving_download_ = {stream, arriving};
  routed_.counts = {};
}

// The later copy is taken first, so that the host waits once.
void InputDist::finish_splits() {
  if (!stays_whole()) arriving_counts_ = arriving_download_.take();
  if (!is_whole_) {
    sent_counts_ = sent_download_.take();
    return;
  }
  sent_counts_.resize(PieceCounts::kSize * layout_->pieces.size());
  for (std::int64_t index = 0; index < count_of(layout_->pieces); ++index) {
    const KeyedJaggedTensor::Key& key = keys_[layout_->pieces[index].route];
    const std::int64_t answers = layout_->pooled ? key.bags.size() : key.ids.size();
    PieceCounts{key.bags.size(), key.ids.size(), answers}.write(sent_counts_, index);
  }
  if (stays_whole()) arriving_counts_ = sent_counts_;
}

// Finding the others' lengths takes a copy, which a small group does not earn back.
bool InputDist::is_left_out(const Piece& piece, const PieceCounts& counts) const {
  return counts.ids == 0 && counts.answers == 0 && piece.relay_count == 0 &&
         layout_->rank_count > tuning().dense_exchange_ranks;
}

std::shared_ptr<LocalBatch> InputDist::exchange_ids(Stream& stream, Communicator& group) {
  const std::vector<std::int64_t> arriving = std::move(arriving_counts_);
  Splits bag_splits;
  Splits id_splits;
  std::vector<Range> sent_bags;
  Range routed_bags;
  for (std::int64_t index = 0; index < count_of(layout_->pieces); ++index) {
    const Piece& piece = layout_->pieces[index];
    const PieceCounts counts = sent(index);
    routed_bags = {routed_bags.end, routed_bags.end + counts.bags};
    if (is_left_out(piece, counts)) continue;
    if (sent_bags.empty() || sent_bags.back().end != routed_bags.begin)
      sent_bags.push_back(routed_bags);
    sent_bags.back().end = routed_bags.end;
    add_segment(bag_splits.send, piece.owner, piece.table, counts.bags);
    add_segment(id_splits.send, piece.owner, piece.table, counts.ids);
  }
  if (total_of(bag_splits.send) < routed_bags.end)
    routed_.lengths = join(stream, routed_.lengths, std::move(sent_bags));

  auto local = std::make_shared<LocalBatch>();
  local->runs.reserve(std::min(layout_->rank_count, tuning().dense_exchange_ranks) *
                      layout_->held.size());
  Range bags;
  Range answered_bags;
  Range ids;
  std::vector<Range> skipping;
  for (Rank source = 0; source < layout_->rank_count; ++source) {
    for (std::int32_t held = 0; held < layout_->held.size(); ++held) {
      const Piece& piece = layout_->held_piece(held);
      const PieceCounts counts = PieceCounts::read(arriving, source * layout_->held.size() + held);
      if (is_left_out(piece, counts)) continue;
      const TableConfig& table = model_->config->tables[piece.table];
      bags = {bags.end, bags.end + counts.bags};
      answered_bags = {answered_bags.end,
                       answered_bags.end + (layout_->pooled ? counts.answers : counts.bags)};
      ids = {ids.end, ids.end + counts.ids};
      if (answered_bags.size() != bags.size()) skipping.push_back(bags);
      add_segment(bag_splits.receive, source, piece.table, bags.size());
      add_segment(id_splits.receive, source, piece.table, ids.size());
      local->runs.push_back(
          {.bags = {.store = layout_->held_stores[held],
                    .bags = answered_bags,
                    .ids = ids,
                    .pooled = layout_->pooled,
                    .weighted = table.weighted || table.feature_processor.has_value(),
                    .vector_stride = piece.columns.size()},
           .arrived_bags = bags,
           .source = layout_->data_parallel ? model_->world_rank : model_->sharding_group[source],
           .lookup = piece.lookup,
           .feature_index = model_->lookups[piece.lookup].feature_index,
           .sender = source,
           .held = held});
    }
  }

  if (stays_whole()) {
    local->lengths = routed_.lengths;
    local->ids = routed_.ids;
    local->id_weights = routed_.weights;
    local->answer_offsets = local->offsets = routed_.offsets;
    routed_ = {};
    return local;
  }
  local->lengths = all_to_all(stream, group, model_->collective("lengths", step_), routed_.lengths,
                              std::move(bag_splits));
  local->ids = all_to_all(stream, group, model_->collective("ids", step_), routed_.ids, id_splits);
  if (layout_->has_weights) {
    local->id_weights = all_to_all(stream, group, model_->collective("id weights", step_),
                                   routed_.weights, std::move(id_splits));
  }
  const RouteKernel& kernel = *model_->parts.route_kernel;
  local->offsets = kernel.offsets_of(stream, local->lengths);
  local->answer_offsets = skipping.empty()
                              ? local->offsets
                              : kernel.without_empty_bags(stream, local->offsets,
                                                          std::move(skipping), answered_bags.end);
  routed_ = {.vector_offsets = routed_.vector_offsets, .filled_bags = routed_.filled_bags};
  return local;
}

}  // namespace shardsim
