#include <cmath>

#include "shardsim/scenario/format/keys.h"

namespace shardsim::sim {
namespace {

void qcomms_keys(Section& keys, QuantizedCommsConfig& config) {
  const QuantizedCommsConfig base;
  keys.field("forward_precision", config.forward_precision, base.forward_precision);
  keys.field("backward_precision", config.backward_precision, base.backward_precision);
  keys.field("forward_loss_scale", config.forward_loss_scale, base.forward_loss_scale);
  keys.field("backward_loss_scale", config.backward_loss_scale, base.backward_loss_scale);
}

void replication_keys(Section& keys, ReplicationConfig& config) {
  const ReplicationConfig base;
  keys.field("sharding_group_size", config.sharding_group_size, base.sharding_group_size);
  keys.field("sync_interval", config.sync_interval, base.sync_interval);
  keys.field("use_inter_host_allreduce", config.use_inter_host_allreduce,
             base.use_inter_host_allreduce);
}

void gib_key(Section& keys, std::string_view key, std::optional<std::int64_t>& bytes) {
  constexpr double kGib = 0x1p30;
  std::optional<double> gib;
  if (bytes) gib = static_cast<double>(*bytes) / kGib;
  keys.field(key, gib, std::nullopt, {.max = 0x1p32});
  if (gib) bytes = std::llround(*gib * kGib);
}

void topology_keys(Section& keys, Topology& config) {
  const Topology base;
  gib_key(keys, "hbm_gib", config.hbm_bytes);
  gib_key(keys, "ddr_gib", config.ddr_bytes);
  keys.field("reserved_fraction", config.reserved_fraction, base.reserved_fraction, kFraction);
  keys.field("hbm_bandwidth", config.hbm_bandwidth, base.hbm_bandwidth);
  keys.field("ddr_bandwidth", config.ddr_bandwidth, base.ddr_bandwidth);
  keys.field("hbm_to_ddr_bandwidth", config.hbm_to_ddr_bandwidth, base.hbm_to_ddr_bandwidth);
  keys.field("intra_host_bandwidth", config.intra_host_bandwidth, base.intra_host_bandwidth);
  keys.field("inter_host_bandwidth", config.inter_host_bandwidth, base.inter_host_bandwidth);
  keys.derived_field("batch_size", config.batch_size, base.batch_size, kAtLeastOne);
}

void fault_keys(Section& keys, Faults& faults) {
  const Faults base;
  keys.field("slow_rank", faults.slow_rank, base.slow_rank);
  keys.field("dead_rank", faults.dead_rank, base.dead_rank);
  keys.only_when(faults.dead_rank >= 0, "dead_rank is given", [&] {
    keys.field("dies_at_operation", faults.dies_at_operation, base.dies_at_operation);
  });
}

}  // namespace

void cluster_keys(Section& top, Scenario& scenario) {
  EmbeddingsConfig& config = scenario.embeddings;
  top.child("qcomms", [&](Section& keys) { qcomms_keys(keys, config.qcomms); });
  top.child("replication", [&](Section& keys) { replication_keys(keys, config.replication); });
  top.child("topology", [&](Section& keys) { topology_keys(keys, config.topology); });
  top.child("faults", [&](Section& keys) { fault_keys(keys, scenario.faults); });
}

}  // namespace shardsim::sim
