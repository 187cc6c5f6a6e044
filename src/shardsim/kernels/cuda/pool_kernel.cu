// A pool's written rows lie in *slots*, in one array that grows, and a hash map has each row's
// slot. An update first finds the last write to each row, so no two threads ever write one slot.

#include "shardsim/kernels/cuda/id_map.cuh"
#include "shardsim/kernels/cuda/kernels.cuh"
#include "shardsim/kernels/cuda/ranges.cuh"

namespace shardsim::SHARDSIM_GPU {
namespace pooling {
namespace {

using Word = std::uint32_t;
constexpr std::int64_t kWordBytes = sizeof(Word);
constexpr int kPackWords = 4;

Span<Word> words_in(Region region) {
  const std::span<std::byte> bytes = bytes_in(region);
  return {reinterpret_cast<Word*>(bytes.data()), count_of(bytes) / kWordBytes};
}

// Row i of `listed` and row slots[i] of `slotted`. A slot of kNoRow reads zeros, and takes nothing.
struct RowCopy {
  Span<Word> listed;
  Span<Word> slotted;
  Span<const std::int64_t> slots;
  std::int64_t row_words;
  bool into_slots;
};

// 2^team_bits neighbouring threads share a row.
template <int kWords>
__global__ void copy_pool_rows(RowCopy copy, int team_bits) {
  const std::int64_t team_size = std::int64_t{1} << team_bits;
  for (const std::int64_t item : thread_items(copy.slots.size() << team_bits)) {
    const std::int64_t row = item >> team_bits;
    const std::int64_t slot = copy.slots.load(row);
    if (copy.into_slots && slot == kNoRow) continue;
    for (std::int64_t word = (item & (team_size - 1)) * kWords; word < copy.row_words;
         word += team_size * kWords) {
      const std::int64_t listed = row * copy.row_words + word;
      const std::int64_t slotted = slot * copy.row_words + word;
      if (copy.into_slots) {
        copy.slotted.store_pack<kWords>(slotted, copy.listed.load_pack<kWords>(listed));
      } else {
        copy.listed.store_pack<kWords>(listed, slot == kNoRow
                                                   ? Pack<Word, kWords>{}
                                                   : copy.slotted.load_pack<kWords>(slotted));
      }
    }
  }
}

void launch_copy(Launcher& gpu, const RowCopy& copy) {
  require_size("pool values", copy.listed.size(), copy.slots.size() * copy.row_words);
  if (copy.listed.empty()) return;
  const bool packs = copy.row_words % kPackWords == 0 && copy.listed.is_aligned<kPackWords>() &&
                     copy.slotted.is_aligned<kPackWords>();
  const std::int64_t accesses = packs ? copy.row_words / kPackWords : copy.row_words;
  const int team_bits = bits_for(std::min<std::int64_t>(accesses, kWarpSize) - 1);
  gpu.launch("copy_pool_rows", packs ? copy_pool_rows<kPackWords> : copy_pool_rows<1>,
             gpu.grid_for(copy.slots.size(), 1 << team_bits), copy, team_bits);
}

__global__ void find_slots(IdMapView map, Span<const std::int64_t> rows, std::int64_t row_count,
                           Span<std::int64_t> slots, FirstFault fault) {
  for (const std::int64_t i : thread_items(rows.size())) {
    const std::int64_t row = rows.load(i);
    if (row < 0 || row >= row_count) fault.report(i);
    slots.store(i, map.find(row).row);
  }
}

__global__ void reverse_rows(Span<const std::int64_t> rows, Span<std::int64_t> reversed) {
  for (const std::int64_t i : thread_items(rows.size())) {
    reversed.store(rows.size() - 1 - i, rows.load(i));
  }
}

// Takes the slot from a write that a later one replaces, and marks the others that have none yet.
__global__ void keep_last_writes(Span<const std::int64_t> firsts_from_end, Span<std::int64_t> slots,
                                 Span<std::int64_t> is_new) {
  for (const std::int64_t i : thread_items(is_new.size())) {
    const std::int64_t from_end = slots.size() - 1 - i;
    const bool is_last = from_end >= 0 && firsts_from_end.load(from_end) == from_end;
    is_new.store(i, is_last && slots.load(i) == kNoRow ? 1 : 0);
    if (from_end >= 0 && !is_last) slots.store(i, +kNoRow);
  }
}

__global__ void give_slots(IdMapView map, Span<const std::int64_t> rows,
                           Span<const std::int64_t> new_before, std::int64_t first_free,
                           Span<std::int64_t> slots) {
  for (const std::int64_t i : thread_items(rows.size())) {
    const std::int64_t rank = new_before.load(i);
    if (new_before.load(i + 1) == rank) continue;
    map.add(rows.load(i), first_free + rank);
    slots.store(i, first_free + rank);
  }
}

class GpuPoolRows final : public PoolRows, public std::enable_shared_from_this<GpuPoolRows> {
 public:
  GpuPoolRows(std::int64_t row_count, std::int64_t row_words)
      : row_count_(row_count), row_words_(row_words) {}

  void update(Stream& stream, Region state, const Tensor<std::int64_t>& rows,
              Region values) override {
    enqueue(
        stream, {.label = "update pool", .reads = {rows.region(), values}, .writes = {state}},
        [self = shared_from_this(), memory = state.allocation->gpu(), targets = span_of(rows),
         source = words_in(values)](Launcher& gpu) { self->write(gpu, memory, targets, source); });
  }

  void lookup(Stream& stream, Region state, const Tensor<std::int64_t>& rows,
              Region values) override {
    enqueue(stream, {.label = "look up pool", .reads = {rows.region(), state}, .writes = {values}},
            [self = shared_from_this(), wanted = span_of(rows),
             target = words_in(values)](Launcher& gpu) { self->read(gpu, wanted, target); });
  }

 private:
  void read(Launcher& gpu, Span<const std::int64_t> rows, Span<Word> values) const {
    const FirstFault fault = gpu.watch();
    launch_copy(gpu, {values, values_.span(), slots_of(gpu, rows, fault), row_words_, false});
    require_rows(gpu, rows, fault);
  }

  void write(Launcher& gpu, const std::shared_ptr<Gpu>& memory, Span<const std::int64_t> rows,
             Span<Word> values) {
    const std::int64_t count = rows.size();
    const Grid grid = gpu.grid_for(count + 1);
    const FirstFault fault = gpu.watch();
    const auto slots = slots_of(gpu, rows, fault);
    const auto reversed = gpu.scratch<std::int64_t>(count);
    const auto new_before = gpu.scratch<std::int64_t>(count + 1);
    gpu.launch("reverse_rows", reverse_rows, grid, rows, reversed);
    gpu.launch("keep_last_writes", keep_last_writes, grid,
               first_occurrences(gpu, reversed, {{0, count}}), slots, new_before);
    gpu.exclusive_sum(new_before, new_before);
    require_rows(gpu, rows, fault);

    const std::int64_t old_count = slots_.size();
    const std::int64_t new_count = gpu.read(new_before, count);
    values_.at_least(gpu, memory, (old_count + new_count) * row_words_, old_count * row_words_);
    slots_.expect(gpu, memory, new_count, 0);
    gpu.launch("give_slots", give_slots, grid, slots_.view(), rows, new_before, old_count, slots);
    launch_copy(gpu, {values, values_.span(), slots, row_words_, true});
  }

  Span<std::int64_t> slots_of(Launcher& gpu, Span<const std::int64_t> rows,
                              FirstFault fault) const {
    const auto slots = gpu.scratch<std::int64_t>(rows.size());
    gpu.launch("find_slots", find_slots, gpu.grid_for(rows.size()), slots_.view(), rows, row_count_,
               slots, fault);
    return slots;
  }

  void require_rows(Launcher& gpu, Span<const std::int64_t> rows, FirstFault fault) const {
    if (const auto place = gpu.first(fault)) {
      const std::int64_t row = gpu.read(rows, *place);
      require_within("pool rows", {row, row + 1}, row_count_);
    }
  }

  std::int64_t row_count_;
  std::int64_t row_words_;
  IdMap slots_;
  LastingArray<Word> values_;
};

class GpuPoolKernel final : public PoolKernel {
 public:
  std::shared_ptr<PoolRows> make_rows(std::int64_t row_count,
                                      std::int64_t row_bytes) const override {
    SHARDSIM_ASSERT(row_bytes % kWordBytes == 0);
    return std::make_shared<GpuPoolRows>(row_count, row_bytes / kWordBytes);
  }

  void pick_rows(Stream& stream, Region from, Region to, std::int64_t row_bytes,
                 std::vector<std::int64_t> picks) const override {
    SHARDSIM_ASSERT(row_bytes % kWordBytes == 0);
    enqueue(stream, {.label = "order pool values", .reads = {from}, .writes = {to}},
            [words = row_bytes / kWordBytes, picks = std::move(picks), source = words_in(from),
             target = words_in(to)](Launcher& gpu) {
              for (const std::int64_t row : picks) {
                require_within("operand", {row * words, (row + 1) * words}, source.size());
              }
              launch_copy(gpu, {target, source, gpu.upload(picks), words, false});
            });
  }
};

}  // namespace
}  // namespace pooling

std::shared_ptr<const PoolKernel> make_pool_kernel() {
  return std::make_shared<pooling::GpuPoolKernel>();
}

}  // namespace shardsim::SHARDSIM_GPU
