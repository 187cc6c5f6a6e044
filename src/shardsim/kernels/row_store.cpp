#include "shardsim/kernels/row_store.h"

#include <fmt/core.h>

#include <algorithm>
#include <new>
#include <numeric>
#include <utility>

#include "shardsim/core/half.h"
#include "shardsim/core/hash.h"

namespace shardsim {
namespace {

constexpr std::int64_t kFloatBytes = sizeof(float);

}  // namespace

RowIndex::RowIndex(std::pmr::memory_resource* gpu_memory)
    : entries_(gpu_memory != nullptr ? gpu_memory : std::pmr::get_default_resource()) {
  // A kernel cannot reach the entries that stand in for an empty map.
  if (gpu_memory != nullptr) grow();
}

std::vector<std::int64_t> RowIndex::rows() const {
  std::vector<std::int64_t> held;
  held.reserve(size_);
  for (const RowSlot& entry : entries_) {
    if (entry.row != kNoRow) held.push_back(entry.row);
  }
  std::sort(held.begin(), held.end());
  return held;
}

void RowIndex::insert(RowSlot entry) {
  // At most half full, so that probes stay short.
  if (2 * (size_ + 1) > count_of(entries_)) grow();
  entries_[view().position_of(entry.row)] = entry;
  ++size_;
}

// Probes stop at a free entry, so those that follow the new gap are placed afresh.
void RowIndex::erase(std::int64_t row) {
  const std::uint64_t mask = entries_.size() - 1;
  std::uint64_t position = view().position_of(row);
  entries_[position] = {};
  --size_;
  for (position = (position + 1) & mask; entries_[position].row != kNoRow;
       position = (position + 1) & mask) {
    const RowSlot entry = std::exchange(entries_[position], {});
    entries_[view().position_of(entry.row)] = entry;
  }
}

void RowIndex::grow() {
  const std::uint32_t bits = std::max(bits_ + 1, 3U);
  const auto old = std::exchange(
      entries_, std::pmr::vector<RowSlot>(std::size_t{1} << bits, entries_.get_allocator()));
  bits_ = bits;
  for (const RowSlot& entry : old) {
    if (entry.row != kNoRow) entries_[view().position_of(entry.row)] = entry;
  }
}

RowStore::RowStore(Stream& stream, const EmbeddingsConfig& config, const TableConfig& table,
                   Range rows, Range columns)
    : token_(stream, "table rows"),
      table_name_(table.name),
      initial_(config, table),
      state_(state_of(table.optimizer.type)),
      index_(token_.memory()) {
  SHARDSIM_ASSERT(table.data_type != Precision::Bf16);
  if (rows.begin < 0 || rows.size() < 0 || columns.begin < 0 || columns.size() < 0) {
    throw ShapeError(fmt::format("table {:?}: rows {} to {} and columns {} to {} are no shard",
                                 table.name, rows.begin, rows.end, columns.begin, columns.end));
  }
  accessor_ = {.row_count = rows.size(),
               .width = columns.size(),
               .momentum1_width = state_width(state_.momentum1, columns.size()),
               .exp_avg_sq_width = state_width(state_.exp_avg_sq, columns.size()),
               .fp16 = table.data_type == Precision::Fp16,
               .rounding = Random(config.seed).at(Purpose::Rounding).at(hash_text(table.name)),
               .first_row = rows.begin,
               .first_column = columns.begin};
  const bool small = row_count() <= config.flat_shard_limit_bytes / bytes_per_row();
  sparse_ = table.storage == RowStorage::Sparse || (table.storage == RowStorage::Auto && !small);
  if (sparse_) {
    accessor_.index = index_.view();
  } else {
    make_flat();
  }
}

std::int64_t RowStore::held_row_count() const { return sparse_ ? index_.size() : row_count(); }

std::vector<std::int64_t> RowStore::held_rows() const {
  if (sparse_) return index_.rows();
  std::vector<std::int64_t> rows(row_count());
  std::iota(rows.begin(), rows.end(), std::int64_t{0});
  return rows;
}

RowValues RowStore::read(std::span<const std::int64_t> rows) const {
  require_rows(rows);
  RowValues values{.rows = {rows.begin(), rows.end()},
                   .weights = std::vector<float>(count_of(rows) * width()),
                   .momentum1 = std::vector<float>(count_of(rows) * momentum1_width()),
                   .exp_avg_sq = std::vector<float>(count_of(rows) * exp_avg_sq_width())};
  for (std::int64_t i = 0; i < count_of(rows); ++i) {
    float* weights = values.weights.data() + i * width();
    const std::int64_t slot = accessor_.slot_of(rows[i]);
    if (slot == kNoRow) {
      initial_.fill(accessor_.first_row + rows[i], accessor_.first_column,
                    {weights, weights + width()});
      continue;
    }
    if (accessor_.fp16) {
      const auto* halves = accessor_.weights_at<std::uint16_t>(slot);
      std::transform(halves, halves + width(), weights, from_fp16);
    } else {
      std::copy_n(accessor_.weights_at<float>(slot), width(), weights);
    }
    std::copy_n(accessor_.momentum1_at(slot), momentum1_width(),
                values.momentum1.data() + i * momentum1_width());
    std::copy_n(accessor_.exp_avg_sq_at(slot), exp_avg_sq_width(),
                values.exp_avg_sq.data() + i * exp_avg_sq_width());
  }
  return values;
}

void RowStore::write(const RowValues& values) {
  const std::int64_t count = count_of(values.rows);
  require_rows(values.rows);
  require_size("written weights", count_of(values.weights), count * width());
  require_size("written momentum1", count_of(values.momentum1), count * momentum1_width());
  require_size("written exp_avg_sq", count_of(values.exp_avg_sq), count * exp_avg_sq_width());
  for (std::int64_t i = 0; i < count; ++i) {
    std::int64_t slot = accessor_.slot_of(values.rows[i]);
    if (slot == kNoRow) slot = add_slot(values.rows[i]);
    set_weights(slot, values.weights.data() + i * width());
    std::copy_n(values.momentum1.data() + i * momentum1_width(), momentum1_width(),
                accessor_.momentum1_at(slot));
    std::copy_n(values.exp_avg_sq.data() + i * exp_avg_sq_width(), exp_avg_sq_width(),
                accessor_.exp_avg_sq_at(slot));
  }
}

void RowStore::reset(std::span<const std::int64_t> rows) {
  require_rows(rows);
  for (std::int64_t i = 0; i < count_of(rows); ++i) {
    // Evicted rows are the cold ones.
    constexpr std::int64_t kRowsAhead = 4;
    if (!sparse_ && i + kRowsAhead < count_of(rows)) {
      const std::byte* ahead = weights_.data() + rows[i + kRowsAhead] * weight_bytes_per_row();
      for (std::int64_t at = 0; at < weight_bytes_per_row(); at += 64)
        __builtin_prefetch(ahead + at);
      __builtin_prefetch(accessor_.momentum1_at(rows[i + kRowsAhead]));
    }
    const std::int64_t slot = accessor_.slot_of(rows[i]);
    if (slot != kNoRow) initialise({rows[i], slot});
  }
}

void RowStore::erase(std::span<const std::int64_t> rows) {
  for (const std::int64_t row : rows) {
    SHARDSIM_ASSERT(sparse_ && holds(row));
    free_slots_.push_back(index_.find(row));
    index_.erase(row);
  }
}

void RowStore::require_rows_or_none(std::span<const std::int64_t> rows) const {
  // Every id of every step passes here. Adding 1 takes kNoRow to 0 and other negatives past the
  // limit, which leaves one comparison.
  const auto limit = static_cast<std::uint64_t>(row_count());
  const auto outside = std::find_if(rows.begin(), rows.end(), [limit](std::int64_t row) {
    return static_cast<std::uint64_t>(row) + 1 > limit;
  });
  if (outside != rows.end()) require_row(*outside);
}

void RowStore::hold(std::span<const std::int64_t> rows) {
  require_rows_or_none(rows);
  if (!sparse_) return;
  for (const std::int64_t row : rows) {
    if (row != kNoRow && index_.find(row) == kNoRow) initialise({row, add_slot(row)});
  }
}

std::int64_t RowStore::weight_bytes_per_row() const {
  return width() * (accessor_.fp16 ? kFloatBytes / 2 : kFloatBytes);
}

// At least 1, so that it can divide.
std::int64_t RowStore::bytes_per_row() const {
  const std::int64_t state_bytes = (momentum1_width() + exp_avg_sq_width()) * kFloatBytes;
  return std::max<std::int64_t>(weight_bytes_per_row() + state_bytes, 1);
}

void RowStore::require_row(std::int64_t row) const {
  if (0 <= row && row < row_count()) return;
  throw ShapeError(fmt::format("table {:?}: local row {} is outside a shard of {} rows",
                               table_name_, row, row_count()));
}

void RowStore::require_rows(std::span<const std::int64_t> rows) const {
  for (const std::int64_t row : rows) require_row(row);
}

void RowStore::make_flat() {
  reserve(row_count());
  for (std::int64_t row = 0; row < row_count(); ++row) initialise({row, row});
}

// Keeps the slots that the index has given out, and changes nothing if it throws.
void RowStore::reserve(std::int64_t slot_count) {
  const auto resized = [&](const RowMemory& memory, std::int64_t slot_bytes) {
    RowMemory larger(slot_count * slot_bytes, token_.memory());
    std::copy_n(memory.data(), index_.size() * slot_bytes, larger.data());
    return larger;
  };
  try {
    // The system may promise more than it has, and then kill the process that uses it.
    if (std::cmp_greater(slot_count, physical_memory_bytes() / bytes_per_row())) {
      throw std::bad_alloc();
    }
    RowMemory weights = resized(weights_, weight_bytes_per_row());
    RowMemory momentum1 = resized(momentum1_, momentum1_width() * kFloatBytes);
    exp_avg_sq_ = resized(exp_avg_sq_, exp_avg_sq_width() * kFloatBytes);
    momentum1_ = std::move(momentum1);
    weights_ = std::move(weights);
  } catch (const std::bad_alloc&) {
    throw EnvironmentError(fmt::format(
        "table {:?}: no memory for {} rows of a {} shard, which take {:.1f} GiB\n  {}", table_name_,
        slot_count, sparse_ ? "sparse" : "flat",
        static_cast<double>(slot_count) * static_cast<double>(bytes_per_row()) * 0x1p-30,
        sparse_ ? "use fewer distinct ids, or more machines"
                : "set storage = \"sparse\", which holds only the rows that are used"));
  }
  accessor_.slot_count = slot_count;
  accessor_.weights = weights_.data();
  accessor_.momentum1 = reinterpret_cast<float*>(momentum1_.data());
  accessor_.exp_avg_sq = reinterpret_cast<float*>(exp_avg_sq_.data());
}

std::int64_t RowStore::add_slot(std::int64_t row) {
  std::int64_t slot = index_.size();
  if (!free_slots_.empty()) {
    slot = free_slots_.back();
    free_slots_.pop_back();
  }
  if (slot == accessor_.slot_count) reserve(std::min(slot + slot / 2 + 4, row_count()));
  index_.insert({row, slot});
  accessor_.index = index_.view();
  return slot;
}

void RowStore::initialise(RowSlot place) {
  const std::int64_t global_row = accessor_.first_row + place.row;
  if (accessor_.fp16) {
    thread_local std::vector<float> values;
    values.resize(width());
    initial_.fill(global_row, accessor_.first_column, values);
    set_weights(place.slot, values.data());
  } else {
    auto* weights = accessor_.weights_at<float>(place.slot);
    initial_.fill(global_row, accessor_.first_column, {weights, weights + width()});
  }
  std::fill_n(accessor_.momentum1_at(place.slot), momentum1_width(), 0.0F);
  std::fill_n(accessor_.exp_avg_sq_at(place.slot), exp_avg_sq_width(), 0.0F);
}

void RowStore::set_weights(std::int64_t slot, const float* values) {
  if (accessor_.fp16) {
    std::transform(values, values + width(), accessor_.weights_at<std::uint16_t>(slot), to_fp16);
  } else {
    std::copy_n(values, width(), accessor_.weights_at<float>(slot));
  }
}

}  // namespace shardsim
