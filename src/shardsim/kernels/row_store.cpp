#include "shardsim/kernels/row_store.h"

#include <fmt/core.h>

#include <algorithm>
#include <mutex>
#include <new>
#include <numeric>
#include <set>
#include <utility>

#include "shardsim/core/half.h"
#include "shardsim/core/hash.h"
#include "shardsim/core/tuning.h"

namespace shardsim {
namespace {

constexpr std::int64_t kFloatBytes = sizeof(float);

/// A copy that lasts as long as the process, since a kernel's report may outlive its table.
const char* lasting_name(const std::string& name) {
  static std::mutex mutex;
  static auto& names = *new std::set<std::string>;
  const std::lock_guard lock(mutex);
  return names.insert(name).first->c_str();
}

}  // namespace

std::int64_t bytes_per_stored_row(const TableConfig& table, std::int64_t width) {
  const OptimizerState state = state_of(table.optimizer.type);
  const std::int64_t state_floats =
      state_width(state.momentum1, width) + state_width(state.exp_avg_sq, width);
  const std::int64_t weight_bytes = table.data_type == Precision::Fp16 ? 2 : kFloatBytes;
  return std::max<std::int64_t>(width * weight_bytes + state_floats * kFloatBytes, 1);
}

void refuse_row(std::string_view table, std::int64_t row, std::int64_t row_count) {
  throw ShapeError(
      fmt::format("table {:?}: local row {} is outside a shard of {} rows", table, row, row_count));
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
  const auto old = std::exchange(entries_, std::vector<RowSlot>(std::size_t{1} << bits));
  bits_ = bits;
  for (const RowSlot& entry : old) {
    if (entry.row != kNoRow) entries_[view().position_of(entry.row)] = entry;
  }
}

RowStore::RowStore(Stream& stream, const EmbeddingsConfig& config, const TableConfig& table,
                   Range rows, Range columns)
    : token_(stream, "table rows"),
      gpu_(token_.gpu()),
      table_name_(table.name),
      initial_(config, table),
      state_(state_of(table.optimizer.type)),
      bytes_per_row_(bytes_per_stored_row(table, columns.size())) {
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
               .first_column = columns.begin,
               .table_name = gpu_ ? lasting_name(table.name) : nullptr};
  const bool small = row_count() <= config.flat_shard_limit_bytes / bytes_per_row_;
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

PlacedRows RowStore::place(std::span<const std::int64_t> rows) const {
  require_rows(rows);
  PlacedRows placed{accessor_, initial_};
  placed.store.index = {};
  placed.places.reserve(rows.size());
  for (const std::int64_t row : rows) placed.places.push_back({row, accessor_.slot_of(row)});
  return placed;
}

void RowStore::reset_on_gpu(PlacedRows rows) {
  if (rows.places.empty() && !rows.is_whole) return;
  gpu_->run_now([&](GpuQueue& queue) {
    gpu_->kernels().move_rows(queue, RowAction::Reset, {std::move(rows)}, {}, 1);
  });
}

template <typename Values>
void RowStore::move_on_gpu(Values& values) const {
  constexpr bool kWrites = std::is_const_v<Values>;
  const std::int64_t row_floats = width() + momentum1_width() + exp_avg_sq_width();
  const std::int64_t part_rows =
      tuning().gpu_part_floats / std::max<std::int64_t>(row_floats, 1) + 1;
  const std::int64_t count = count_of(values.rows);
  for (std::int64_t first = 0; first < count; first += part_rows) {
    const Range part{first, std::min(first + part_rows, count)};
    gpu_->run_now([&](GpuQueue& queue) {
      const std::size_t size = part.size() * row_floats;
      const std::span buffer(reinterpret_cast<float*>(queue.scratch(size * kFloatBytes)), size);
      const auto move = [&](RowAction action) {
        gpu_->kernels().move_rows(queue, action, {place(part_of(std::span(values.rows), part))},
                                  buffer, 1);
      };
      if (!kWrites) move(RowAction::Read);
      float* next = buffer.data();
      for (auto* field : {&values.weights, &values.momentum1, &values.exp_avg_sq}) {
        const std::int64_t own_width = count_of(*field) / count;
        auto* const on_host = field->data() + part.begin * own_width;
        if constexpr (kWrites) {
          queue.upload(next, on_host, part.size() * own_width * kFloatBytes);
        } else {
          queue.download(on_host, next, part.size() * own_width * kFloatBytes);
        }
        next += part.size() * own_width;
      }
      if (kWrites) move(RowAction::Write);
    });
  }
}

RowValues RowStore::read(std::span<const std::int64_t> rows) const {
  token_.note_read();
  require_rows(rows);
  RowValues values{.rows = {rows.begin(), rows.end()},
                   .weights = std::vector<float>(count_of(rows) * width()),
                   .momentum1 = std::vector<float>(count_of(rows) * momentum1_width()),
                   .exp_avg_sq = std::vector<float>(count_of(rows) * exp_avg_sq_width())};
  if (gpu_) {
    move_on_gpu(values);
    return values;
  }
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
  token_.note_write();
  const std::int64_t count = count_of(values.rows);
  require_rows(values.rows);
  require_size("written weights", count_of(values.weights), count * width());
  require_size("written momentum1", count_of(values.momentum1), count * momentum1_width());
  require_size("written exp_avg_sq", count_of(values.exp_avg_sq), count * exp_avg_sq_width());
  for (std::int64_t i = 0; i < count; ++i) {
    std::int64_t slot = accessor_.slot_of(values.rows[i]);
    if (slot == kNoRow) slot = add_slot(values.rows[i]);
    if (gpu_) continue;
    set_weights(slot, values.weights.data() + i * width());
    std::copy_n(values.momentum1.data() + i * momentum1_width(), momentum1_width(),
                accessor_.momentum1_at(slot));
    std::copy_n(values.exp_avg_sq.data() + i * exp_avg_sq_width(), exp_avg_sq_width(),
                accessor_.exp_avg_sq_at(slot));
  }
  if (gpu_) move_on_gpu(values);
}

void RowStore::reset(std::span<const std::int64_t> rows) {
  token_.note_write();
  if (gpu_) return reset_on_gpu(place(rows));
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
  token_.note_write();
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
  token_.note_write();
  std::vector<std::int64_t> made;
  for (const std::int64_t row : rows) {
    if (row == kNoRow || index_.find(row) != kNoRow) continue;
    const RowSlot added{row, add_slot(row)};
    gpu_ ? made.push_back(row) : initialise(added);
  }
  if (gpu_) reset(made);
}

std::int64_t RowStore::weight_bytes_per_row() const {
  return width() * (accessor_.fp16 ? kFloatBytes / 2 : kFloatBytes);
}

void RowStore::require_row(std::int64_t row) const {
  if (row < 0 || row >= row_count()) refuse_row(table_name_, row, row_count());
}

void RowStore::require_rows(std::span<const std::int64_t> rows) const {
  for (const std::int64_t row : rows) require_row(row);
}

void RowStore::make_flat() {
  reserve(row_count());
  if (gpu_) return reset_on_gpu({.store = accessor_, .initial = initial_, .is_whole = true});
  for (std::int64_t row = 0; row < row_count(); ++row) initialise({row, row});
}

// Keeps the slots that the index has given out, and changes nothing if it throws.
void RowStore::reserve(std::int64_t slot_count) {
  const auto resized = [&](const RowMemory& memory, std::int64_t slot_bytes) {
    RowMemory larger(slot_count * slot_bytes, gpu_);
    const std::size_t kept_bytes = index_.size() * slot_bytes;
    if (!gpu_) {
      std::copy_n(memory.data(), kept_bytes, larger.data());
    } else if (kept_bytes > 0) {
      gpu_->run_now([&](GpuQueue& queue) { queue.copy(larger.data(), memory.data(), kept_bytes); });
    }
    return larger;
  };
  try {
    // The system may promise more than it has, and then kill the process that uses it.
    const std::size_t most_bytes = gpu_ ? PTRDIFF_MAX : physical_memory_bytes();
    if (std::cmp_greater(slot_count, most_bytes / bytes_per_row_)) {
      throw std::bad_alloc();
    }
    RowMemory weights = resized(weights_, weight_bytes_per_row());
    RowMemory momentum1 = resized(momentum1_, momentum1_width() * kFloatBytes);
    exp_avg_sq_ = resized(exp_avg_sq_, exp_avg_sq_width() * kFloatBytes);
    momentum1_ = std::move(momentum1);
    weights_ = std::move(weights);
  } catch (const std::bad_alloc&) {
    throw EnvironmentError(fmt::format(
        "table {:?}: no memory{} for {} rows of a {} shard, which take {:.1f} GiB\n  {}",
        table_name_, gpu_ ? " on the GPU" : "", slot_count, sparse_ ? "sparse" : "flat",
        static_cast<double>(slot_count) * static_cast<double>(bytes_per_row_) * 0x1p-30,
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
