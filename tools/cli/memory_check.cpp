#include "tools/cli/memory_check.h"

#include <fmt/core.h>

#include <algorithm>

#include "shardsim/core/text.h"
#include "shardsim/fuzz/worker.h"
#include "shardsim/os/memory_room.h"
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

void require_room(const std::string& work, double bytes, const sim::MemoryRoom& room,
                  const sim::MemoryNeed::Part& largest) {
  if (bytes <= static_cast<double>(room.bytes)) return;
  throw EnvironmentError(
      fmt::format("{} needs at least {} of memory, and {} leaves {}\n  The largest part is {}. {}",
                  work, estimated_bytes(bytes), room.bound, shardsim::as_bytes(room.bytes),
                  largest.purpose, largest.remedy));
}

void require_room(const std::string& work, const sim::MemoryNeed& need,
                  const sim::MemoryRoom& room) {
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
    require_room(work, need, sim::memory_room());
    require_room(work, with_stacks(need, ranks.rank_count), sim::address_room());
    return;
  }
  sim::MemoryNeed whole = need;
  whole.parts.push_back({kProcessBytes * ranks.rank_count, "the processes themselves",
                         "Use fewer ranks, or --backend sim."});
  const std::string each = "each process of " + work;
  const double share = whole.bytes() / ranks.rank_count;
  require_room(each, share, sim::address_room(), whole.largest_part());
  if (console.job == nullptr) return require_room(work, whole, sim::memory_room());
  // The user's own launcher may have spread the job over many machines.
  require_room(each, share, sim::memory_room(), whole.largest_part());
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
  require_room(work, need, sim::memory_room());
  need = with_stacks(std::move(need), largest_world);
  require_room(work, need, sim::address_room());
  require_room(work, need,
               {sim::fuzz::memory_share(worker_count),
                fmt::format("a worker's share with --jobs {}", worker_count)});
}

void require_memory_to_go_on(const Console& console) {
  // Only a process that holds this many times what is left is itself to blame.
  constexpr std::int64_t kHeldPerLeft = 19;
  const sim::MemoryRoom room = sim::memory_room();
  const std::int64_t held = sim::resident_bytes();
  if (room.bytes >= held / kHeldPerLeft) return;
  throw EnvironmentError(fmt::format("out of memory: this work holds {}, and {} leaves {}\n  {}",
                                     shardsim::as_bytes(held), room.bound,
                                     shardsim::as_bytes(room.bytes), memory_remedy(console)));
}

std::string memory_remedy(const Console& console) {
  const std::string& command = console.command;
  if (command == "run")
    return "Use fewer ranks, fewer steps or a smaller batch_size, or --metadata-only.";
  if (command == "train") {
    return "Use fewer ranks, a smaller batch_size or model.shuffle_buffer, or smaller tables.";
  }
  if (command == "fuzz") return "Use fewer --jobs, or a smaller --world.";
  if (command == "tune-zch") {
    return "Memory follows the distinct ids: give a part of the file, or fewer --slots.";
  }
  if (command == "analyze") {
    return "Memory follows the distinct ids and the ranks: choose fewer columns with --feature, "
           "fold the ids with --num-embeddings, or use a smaller --world.";
  }
  if (command == "plan") return "Use fewer ranks or fewer tables, or give a shorter log.";
  if (command == "reshard") return "Memory follows the rows of one shard: use a larger --world.";
  return "Free some memory, or use a larger machine.";
}

}  // namespace shardsim::cli
