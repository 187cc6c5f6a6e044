#include "shardsim/checkpoint/checkpoint_codec.h"

#include <array>

#include "shardsim/os/format_error.h"
#include "shardsim/plan/routing.h"

namespace shardsim {
namespace {

bool has_mch(const TableConfig& table) {
  return table.managed_collision && table.managed_collision->kind == CollisionKind::Mch;
}

std::string module_path_of(const TableConfig& table) {
  if (table.pooling == Pooling::None) return "embeddings." + table.name;
  return (table.feature_processor ? "_embedding_bag_collection.embedding_bags."
                                  : "embedding_bags.") +
         table.name;
}

const char* collision_buffer_of(const TableConfig& table, ShardField field) {
  constexpr std::array kMch = {
      "_mch_sorted_raw_ids",   "_mch_remapped_ids_mapping", "_mch_counts",
      "_mch_last_access_iter", "_current_iter_tensor",      "_history_ids",
      "_history_counts",       "_history_last_access_iter", "_history_capacity"};
  constexpr std::array kMpzch = {"_hash_zch_identities", "_hash_zch_rows", "",
                                 "_hash_zch_metadata"};
  const auto index =
      static_cast<std::size_t>(field) - static_cast<std::size_t>(ShardField::ResidentIds);
  return has_mch(table) ? kMch.at(index) : kMpzch.at(index);
}

template <typename Record>
using RecordColumns = std::vector<std::pair<ShardField, std::int64_t Record::*>>;

RecordColumns<Resident> resident_columns(const TableConfig& table) {
  RecordColumns<Resident> columns{{ShardField::ResidentIds, &Resident::id},
                                  {ShardField::ResidentRows, &Resident::row},
                                  {ShardField::ResidentTimes, &Resident::time}};
  if (has_mch(table)) columns.emplace_back(ShardField::ResidentCounts, &Resident::count);
  return columns;
}

RecordColumns<PendingId> history_columns() {
  return {{ShardField::HistoryIds, &PendingId::id},
          {ShardField::HistoryCounts, &PendingId::count},
          {ShardField::HistoryTimes, &PendingId::time}};
}

template <typename Record>
void encode_records(const std::vector<Record>& records, const RecordColumns<Record>& columns,
                    CheckpointCodec::Integers& integers) {
  for (const auto& [field, member] : columns) {
    std::vector<std::int64_t>& values = integers[field];
    for (const Record& record : records) values.push_back(record.*member);
  }
}

template <typename Record>
std::vector<Record> decode_records(const RecordColumns<Record>& columns,
                                   const CheckpointCodec::IntegerReader& read) {
  std::vector<Record> records;
  for (const auto& [field, member] : columns) {
    const std::vector<std::int64_t> values = read(field);
    if (field == columns.front().first) records.resize(values.size());
    io::require_format(values.size() == records.size(), "its collision tensors differ in length");
    for (std::size_t i = 0; i < values.size(); ++i) records[i].*member = values[i];
  }
  return records;
}

std::int64_t decode_counter(const std::vector<std::int64_t>& values, std::int64_t min = 0,
                            std::int64_t max = std::int64_t{1} << 61) {
  io::require_format(values.size() == 1 && values[0] >= min && values[0] <= max,
                     "a counter is not one number in range");
  return values[0];
}

}  // namespace

std::string CheckpointCodec::key_of(const TableConfig& table, ShardField field) const {
  const std::string module = module_path_of(table);
  const std::string optimizer = "state." + module + ".weight." + table.name;
  switch (field) {
    case ShardField::Weight:
      return module + ".weight";
    case ShardField::HeldRows:
      return module + ".rows";
    case ShardField::UnsyncedRows:
      return module + ".unsynced";
    case ShardField::Momentum1:
      return optimizer + ".momentum1";
    case ShardField::ExpAvgSq:
      return optimizer + ".exp_avg_sq";
    case ShardField::OptimizerSteps:
      return optimizer + ".iter";
    default:
      return "_managed_collision_collection._managed_collision_modules." + table.name + "." +
             collision_buffer_of(table, field);
  }
}

std::string CheckpointCodec::position_weights_key(const Lookup& lookup) const {
  return "_feature_processors.position_weights." + lookup.output_name;
}

const io::TensorEntry* CheckpointCodec::find(const io::TensorEntries& file,
                                             const TableConfig& table, ShardField field) const {
  const auto found = file.find(key_of(table, field));
  return found == file.end() ? nullptr : &found->second;
}

CheckpointCodec::Integers CheckpointCodec::encode(const TableConfig& table,
                                                  const ShardCounters& counters) const {
  Integers integers;
  integers[ShardField::OptimizerSteps] = {counters.optimizer_steps};
  if (!table.managed_collision) {
    integers[ShardField::UnsyncedRows] = counters.unsynced_rows;
    return integers;
  }
  encode_records(counters.collision.residents, resident_columns(table), integers);
  if (!has_mch(table)) return integers;
  encode_records(counters.collision.history, history_columns(), integers);
  integers[ShardField::CollisionSteps] = {counters.collision.step_count};
  integers[ShardField::HistoryCapacity] = {counters.collision.history_capacity};
  return integers;
}

ShardCounters CheckpointCodec::decode(const TableConfig& table, const IntegerReader& read) const {
  ShardCounters counters{.optimizer_steps = decode_counter(read(ShardField::OptimizerSteps))};
  if (!table.managed_collision) {
    counters.unsynced_rows = read(ShardField::UnsyncedRows);
    return counters;
  }
  RemapperState& collision = counters.collision;
  collision.residents = decode_records(resident_columns(table), read);
  if (!has_mch(table)) return counters;
  collision.history = decode_records(history_columns(), read);
  collision.step_count = decode_counter(read(ShardField::CollisionSteps));
  collision.history_capacity = decode_counter(read(ShardField::HistoryCapacity), -1, INT64_MAX);
  return counters;
}

RemapperState CheckpointCodec::share_of(const TableConfig& table, const TablePlan& plan,
                                        std::int32_t row_shard, RemapperState saved) const {
  const Router router(table, plan);
  const auto goes_elsewhere = [&](const auto& entry) {
    return router.row_shard_of(entry.id) != row_shard;
  };
  std::erase_if(saved.residents, goes_elsewhere);
  std::erase_if(saved.history, goes_elsewhere);
  return saved;
}

}  // namespace shardsim
