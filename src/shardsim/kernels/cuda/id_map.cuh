#pragma once

#include <cstdint>
#include <vector>

#include "shardsim/core/random.h"
#include "shardsim/kernels/cuda/lasting_array.cuh"
#include "shardsim/kernels/cuda/launch.cuh"

namespace shardsim::SHARDSIM_GPU {

/// What a kernel sees of a hash map from any 64-bit id to a row. A cell is an id and its row, which
/// come in one load. Cells are probed linearly; their order depends on timing, but no answer does.
struct IdMapView {
  static constexpr std::int64_t kUnused = -1;  ///< In place of a row: the cell has no id.
  static constexpr std::int64_t kLeft = -2;    ///< Its id has left, and may come back.

  Span<std::int64_t> words;

  struct Found {
    std::int64_t word = -1;  ///< Where the id's row is kept, if it has a cell.
    std::int64_t row = kNoRow;
  };

  __device__ __forceinline__ Found find(std::int64_t id) const {
    if (words.empty()) return {};
    for (std::int64_t word = home_of(id);; word = after(word)) {
      const Pack<std::int64_t, 2> cell = words.load_pack<2>(word);
      if (cell[1] == kUnused) return {};
      if (cell[0] == id) return {word + 1, cell[1] == kLeft ? -1 : cell[1]};
    }
  }

  /// For an id that has no cell. No thread of the launch may `find`, or add the same id.
  __device__ __forceinline__ void add(std::int64_t id, std::int64_t row) const {
    std::int64_t word = home_of(id);
    while (words.atomic_compare_exchange(word + 1, kUnused, row) != kUnused) word = after(word);
    words.store(word, id);
  }

 private:
  __device__ __forceinline__ std::int64_t home_of(std::int64_t id) const {
    return static_cast<std::int64_t>(Random(id).bits()) & (words.size() - 2);
  }
  __device__ __forceinline__ std::int64_t after(std::int64_t word) const {
    return (word + 2) & (words.size() - 1);
  }
};

/// Its memory follows the ids that it holds.
class IdMap {
 public:
  [[nodiscard]] IdMapView view() const { return {words_.span()}; }
  [[nodiscard]] std::int64_t size() const { return size_; }

  /// Makes room for the ids that the next kernels add and take out. Earlier views are then stale.
  void expect(Launcher& gpu, const std::shared_ptr<Gpu>& memory, std::int64_t arriving_count,
              std::int64_t leaving_count);
  void clear(Launcher& gpu);

 private:
  LastingArray<std::int64_t> words_;
  std::int64_t size_ = 0;
  std::int64_t used_cells_ = 0;  ///< Or fewer.
};

struct IdMapChange {
  std::int64_t map = 0;
  std::int64_t id = 0;
  std::int64_t row = 0;  ///< kNoRow takes the id out.
};

/// Requires maps that `expect` them, and no two changes to one id of one map.
void change_maps(Launcher& gpu, const std::vector<IdMap>& maps,
                 const std::vector<IdMapChange>& changes);

/// For each of `ids`, the first place in its group that has the same id. `groups` are ascending,
/// and an id outside them all is its own first. The result is scratch memory.
[[nodiscard]] Span<const std::int64_t> first_occurrences(Launcher& gpu,
                                                         Span<const std::int64_t> ids,
                                                         const std::vector<Range>& groups);

}  // namespace shardsim::SHARDSIM_GPU
