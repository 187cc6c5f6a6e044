#include "tools/cli/memory_check.h"

#include <fmt/core.h>

#include <algorithm>

#include "shardsim/core/text.h"
#include "shardsim/fuzz/worker.h"
#include "shardsim/os/machine_limits.h"
#include "shardsim/verify/memory_need.h"

namespace shardsim::cli {
namespace {

// A process of a job holds at least this much that no other shares.
constexpr double kProcessBytes = 3 << 20;
// A simulated rank reserves this much for its stack, and touches little of it.
constexpr double kRankStackBytes = 1 << 20;

std::string estimated_bytes(double bytes) {
  return shardsim::as_bytes(static_cast<std::int64_t>(std::min(bytes, 0x1p62)));
}

void require_room(const std::string& work, double bytes, const MemoryRoom& room,
                  const sim::MemoryNeed::Part& largest) {
  if (bytes <= static_cast<double>(room.bytes)) return;
  throw EnvironmentError(
      fmt::format("{} needs at least {} of memory, and {} leaves {}\n  The largest part is {}. {}",
                  work, estimated_bytes(bytes), room.bound, shardsim::as_bytes(room.bytes),
                  largest.purpose, largest.remedy));
}

void require_room(const std::string& work, const sim::MemoryNeed& need, const MemoryRoom& room) {
  require_room(work, need.bytes(), room, need.largest_part());
}

sim::MemoryNeed with_stacks(sim::MemoryNeed need, std::int32_t rank_count) {
  need.parts.push_back({kRankStackBytes * rank_count, "the ranks' stacks", "Use fewer ranks."});
  return need;
}

}  // namespace

void require_memory(const sim::MemoryNeed& need, RankHosts ranks, const Console& console) {
  const std::string work = "this work on " + shardsim::counted(ranks.rank_count, "rank");
  if (!ranks.are_processes) {
    require_room(work, need, memory_room());
    require_room(work, with_stacks(need, ranks.rank_count), address_room());
    return;
  }
  sim::MemoryNeed whole = need;
  whole.parts.push_back({kProcessBytes * ranks.rank_count, "the processes themselves",
                         "Use fewer ranks, or --backend sim."});
  const std::string each = "each process of " + work;
  const double share = whole.bytes() / ranks.rank_count;
  require_room(each, share, address_room(), whole.largest_part());
  if (console.job == nullptr) return require_room(work, whole, memory_room());
  // The user's own launcher may have spread the job over many machines.
  require_room(each, share, memory_room(), whole.largest_part());
}

void require_memory_to_fuzz(const sim::Scenario* around, std::int32_t largest_world,
                            std::int32_t worker_count) {
  sim::Scenario least = around != nullptr ? *around : sim::Scenario();
  if (around == nullptr) least.embeddings.tables = {{"table", 1, 1}};
  least.batches.clear();
  least.checkpoint.reset();
  least.batch_sizes = {1};
  least.steps = 1;
  sim::MemoryNeed need = sim::memory_to_run(sim::with_world(least, largest_world), {});
  for (sim::MemoryNeed::Part& part : need.parts) {
    part.remedy = "Use a smaller --world, fewer --jobs, or a smaller model.";
  }
  const std::string work = "a case on " + shardsim::counted(largest_world, "rank");
  require_room(work, need, memory_room());
  need = with_stacks(std::move(need), largest_world);
  require_room(work, need, address_room());
  require_room(work, need,
               {sim::fuzz::memory_share(worker_count),
                fmt::format("a worker's share with --jobs {}", worker_count)});
}

void require_memory_to_go_on(const Console& console) {
  // Only a process that holds this many times what is left is itself to blame.
  constexpr std::int64_t kHeldPerLeft = 19;
  const MemoryRoom room = memory_room();
  const std::int64_t held = resident_bytes();
  if (room.bytes >= held / kHeldPerLeft) return;
  throw EnvironmentError(fmt::format("out of memory: this work holds {}, and {} leaves {}\n  {}",
                                     shardsim::as_bytes(held), room.bound,
                                     shardsim::as_bytes(room.bytes), console.memory_remedy));
}

}  // namespace shardsim::cli
