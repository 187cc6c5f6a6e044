// Faulty checkpoint codecs.
#include <algorithm>
#include <set>
#include <utility>

#include "shardsim/bugs/faults.h"
#include "shardsim/checkpoint/checkpoint_codec.h"

namespace shardsim::sim::faults {
namespace {

struct FaultyCodec : CheckpointCodec {
  std::function<void()> note_run;
};

template <typename Codec>
void use_codec(RankParts& parts, Codec codec) {
  codec.note_run = parts.note_run;
  parts.sharding.parts.checkpoint_codec = std::make_shared<Codec>(std::move(codec));
}

template <typename Codec>
void use_codec(RankParts& parts) {
  use_codec(parts, Codec());
}

// A table takes every key that starts with its path, with no separator after it. Of two tensors for
// one field, the later wins.
struct MatchesByPrefix final : FaultyCodec {
  const io::TensorEntry* find(const io::TensorEntries& file, const TableConfig& table,
                              ShardField field) const override {
    note_run();
    const std::string key = key_of(table, field);
    const std::string path = key.substr(0, key.find("." + table.name + ".") + 1) + table.name;
    const std::string leaf = key.substr(key.rfind('.'));
    const io::TensorEntry* found = nullptr;
    for (const auto& [name, entry] : file) {
      if (name.starts_with(path) && name.ends_with(leaf)) found = &entry;
    }
    return found;
  }
};

// Data-parallel tables are trained by the dense optimizer, which has its own names for the moments.
struct NamesMomentsByOptimizer final : FaultyCodec {
  std::set<std::string> data_parallel;

  std::string key_of(const TableConfig& table, ShardField field) const override {
    if (field == ShardField::Momentum1) note_run();
    if (data_parallel.contains(table.name)) {
      const std::string parameter = "state." + CheckpointCodec::key_of(table, ShardField::Weight);
      if (field == ShardField::Momentum1) return parameter + ".exp_avg";
      if (field == ShardField::ExpAvgSq) return parameter + ".exp_avg_sq";
    }
    return CheckpointCodec::key_of(table, field);
  }
};

void name_moments_by_optimizer(RankParts& parts) {
  NamesMomentsByOptimizer codec;
  const ShardingPlan plan = plan_of(parts);
  for (std::size_t table = 0; table < plan.tables.size(); ++table) {
    if (plan.tables[table].sharding_type != ShardingType::DataParallel) continue;
    codec.data_parallel.insert(parts.config.tables[table].name);
  }
  use_codec(parts, std::move(codec));
}

struct OmitsStepCount final : FaultyCodec {
  Integers encode(const TableConfig& table, const ShardCounters& counters) const override {
    note_run();
    Integers integers = CheckpointCodec::encode(table, counters);
    integers.erase(ShardField::OptimizerSteps);
    return integers;
  }
  ShardCounters decode(const TableConfig& table, const IntegerReader& read) const override {
    note_run();
    return CheckpointCodec::decode(table, [&](ShardField field) {
      return field == ShardField::OptimizerSteps ? std::vector<std::int64_t>{0} : read(field);
    });
  }
};

// Only the optimizers with a second moment have a step count to lose.
void omit_step_count(RankParts& parts) {
  const auto counts_steps = [](const TableConfig& table) {
    return state_of(table.optimizer.type).exp_avg_sq != StateShape::None;
  };
  if (std::ranges::any_of(parts.config.tables, counts_steps)) use_codec<OmitsStepCount>(parts);
}

// The id map is cut like any other tensor, so an id goes to whoever holds its old row.
struct CutsIdMapByPosition final : FaultyCodec {
  RemapperState share_of(const TableConfig& table, const TablePlan& plan, std::int32_t row_shard,
                         RemapperState saved) const override {
    RemapperState share = CheckpointCodec::share_of(table, plan, row_shard, saved);
    if (table.managed_collision->kind != CollisionKind::Mch) return share;
    note_run();
    share.residents = std::move(saved.residents);
    std::erase_if(share.residents, [&](const Resident& resident) {
      return !plan.shards[row_shard].rows.contains(resident.row);
    });
    return share;
  }
};

struct GathersIdsAsFloats final : FaultyCodec {
  Integers encode(const TableConfig& table, const ShardCounters& counters) const override {
    ShardCounters gathered = counters;
    for (Resident& resident : gathered.collision.residents) {
      note_run();
      const auto rounded = static_cast<float>(resident.id);
      resident.id = rounded < 0x1p63F ? static_cast<std::int64_t>(rounded) : INT64_MAX;
    }
    return CheckpointCodec::encode(table, gathered);
  }
};

}  // namespace

std::vector<Fault> codec_faults() {
  return {{"ckpt-prefix-match-takes-sibling-keys", use_codec<MatchesByPrefix>},
          {"ckpt-optimizer-keys-depend-on-sharding", name_moments_by_optimizer},
          {"ckpt-optimizer-step-count-not-saved", omit_step_count},
          {"ckpt-mch-reshard-off-old-boundaries", use_codec<CutsIdMapByPosition>},
          {"gather-passes-ids-through-float", use_codec<GathersIdsAsFloats>}};
}

}  // namespace shardsim::sim::faults
