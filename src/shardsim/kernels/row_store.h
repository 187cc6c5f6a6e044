#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "shardsim/core/config.h"
#include "shardsim/core/index.h"
#include "shardsim/core/initial_weights.h"
#include "shardsim/core/observer.h"
#include "shardsim/core/traits.h"
#include "shardsim/device/tensor.h"
#include "shardsim/kernels/gpu_kernels.h"
#include "shardsim/kernels/row_accessor.h"
#include "shardsim/kernels/row_memory.h"

namespace shardsim {

/// Owns the map behind a RowIndexView. An empty one allocates nothing.
class RowIndex {
 public:
  /// Valid until the next `insert` or `erase`.
  [[nodiscard]] RowIndexView view() const {
    if (entries_.empty()) return {kNoEntries, 1};
    return {entries_.data(), bits_};
  }
  [[nodiscard]] std::span<const RowSlot> entries() const {
    return {view().entries, std::size_t{1} << view().bits};
  }
  [[nodiscard]] std::int64_t size() const { return size_; }
  /// The row's slot, or kNoRow.
  [[nodiscard]] std::int64_t find(std::int64_t row) const {
    const RowIndexView map = view();
    return map.entries[map.position_of(row)].slot;
  }
  /// Ascending.
  [[nodiscard]] std::vector<std::int64_t> rows() const;

  /// Requires a row that is not in the map.
  void insert(RowSlot entry);
  /// Requires a row that is in the map.
  void erase(std::int64_t row);

 private:
  static constexpr RowSlot kNoEntries[2] = {};

  void grow();

  std::vector<RowSlot> entries_;
  std::uint32_t bits_ = 0;
  std::int64_t size_ = 0;
};

/// The weights and optimizer state of one shard, by local row. Work reaches it in stream order,
/// declaring `region()` and holding a reference. A row outside the shard is a ShapeError.
///
/// On a GPU the rows are in its memory, and a sparse store's index is the host's. Members that
/// read, change or make rows then wait for the GPU, and require that no command is using the store.
class RowStore {
 public:
  /// The part of `table` at these global rows and columns, flat or sparse as the config says. Flat
  /// storage that the machine cannot hold is an EnvironmentError.
  RowStore(Stream& stream, const EmbeddingsConfig& config, const TableConfig& table, Range rows,
           Range columns);

  [[nodiscard]] Region region() const { return token_.region(); }
  /// Needed before any stream but the constructor's uses the store.
  void record_stream(Stream& stream) const { token_.record_stream(stream); }

  [[nodiscard]] const std::string& table_name() const { return table_name_; }
  [[nodiscard]] const InitialWeights& initial_weights() const { return initial_; }
  [[nodiscard]] bool sparse() const { return sparse_; }
  [[nodiscard]] std::int64_t row_count() const { return accessor_.row_count; }
  [[nodiscard]] std::int64_t width() const { return accessor_.width; }
  /// Values per row in each state as allocated: 0, 1 or the width.
  [[nodiscard]] std::int64_t momentum1_width() const { return accessor_.momentum1_width; }
  [[nodiscard]] std::int64_t exp_avg_sq_width() const { return accessor_.exp_avg_sq_width; }
  /// Whether the state is kept per row or per element, which a width of 1 would hide.
  [[nodiscard]] OptimizerState state() const { return state_; }

  /// The rows that take memory: all of a flat store, and those made so far of a sparse one.
  [[nodiscard]] std::int64_t held_row_count() const;
  [[nodiscard]] bool holds(std::int64_t row) const { return accessor_.slot_of(row) != kNoRow; }
  /// Ascending.
  [[nodiscard]] std::vector<std::int64_t> held_rows() const;

  /// A row that is not held reads as its initial weights, and stays unmade.
  [[nodiscard]] RowValues read(std::span<const std::int64_t> rows) const;
  /// Requires distinct rows. An fp16 store rounds the weights to nearest.
  void write(const RowValues& values);
  /// Gives the rows their initial weights, and zeroes their optimizer state.
  void reset(std::span<const std::int64_t> rows);
  /// Forgets held rows of a sparse store, whose memory then serves the next rows made.
  void erase(std::span<const std::int64_t> rows);

  /// Throws ShapeError unless each of `rows` is in the shard or is kNoRow.
  void require_rows_or_none(std::span<const std::int64_t> rows) const;
  /// Makes those of `rows` that are not held, so that a kernel can reach them. Skips kNoRow.
  void hold(std::span<const std::int64_t> rows);
  /// For kernels. Its pointers change when a sparse store makes a row.
  [[nodiscard]] const RowAccessor& accessor() {
    token_.note_read();
    return accessor_;
  }
  /// The part of it that never changes.
  [[nodiscard]] RowAccessor sizes() const {
    return {.row_count = row_count(), .width = width(), .table_name = accessor_.table_name};
  }
  /// For a GPU's kernels, which cannot reach the index. Any row outside the shard is refused.
  [[nodiscard]] PlacedRows place(std::span<const std::int64_t> rows) const;

 private:
  [[nodiscard]] std::int64_t weight_bytes_per_row() const;
  void require_row(std::int64_t row) const;
  void require_rows(std::span<const std::int64_t> rows) const;
  void make_flat();
  void reserve(std::int64_t slot_count);
  std::int64_t add_slot(std::int64_t row);
  void initialise(RowSlot place);
  void set_weights(std::int64_t slot, const float* values);
  void reset_on_gpu(PlacedRows rows);
  /// `Values` is const for a write.
  template <typename Values>
  void move_on_gpu(Values& values) const;

  StateToken token_;
  std::shared_ptr<Gpu> gpu_;
  std::string table_name_;
  InitialWeights initial_;
  OptimizerState state_;
  std::int64_t bytes_per_row_;
  bool sparse_ = false;
  RowAccessor accessor_;
  RowIndex index_;
  std::vector<std::int64_t> free_slots_;
  RowMemory weights_;
  RowMemory momentum1_;
  RowMemory exp_avg_sq_;
};

/// What a row of `table` takes, with its optimizer state, in a shard of this width. At least 1.
[[nodiscard]] std::int64_t bytes_per_stored_row(const TableConfig& table, std::int64_t width);

/// Throws ShapeError for a local row that is outside its shard.
[[noreturn]] void refuse_row(std::string_view table, std::int64_t row, std::int64_t row_count);

}  // namespace shardsim
