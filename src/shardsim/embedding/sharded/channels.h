#pragma once

#include <memory>
#include <vector>

#include "shardsim/embedding/sharded/batch_context.h"

namespace shardsim {

/// Input distribution runs ahead on a stream of its own, so it has communicators of its own.
struct Channels {
  std::unique_ptr<Communicator> self = make_single_rank_communicator();
  std::unique_ptr<Communicator> group_input;
  std::unique_ptr<Communicator> group_output;
  std::unique_ptr<Communicator> world_input;
  std::unique_ptr<Communicator> world_output;
  std::unique_ptr<Communicator> host;
  std::unique_ptr<Communicator> replicas;

  [[nodiscard]] Communicator& input_of(const PieceLayout& layout) const {
    return layout.data_parallel ? *self : *group_input;
  }
  [[nodiscard]] VectorChannels vectors() const { return {group_output.get(), host.get()}; }
};

/// Collective. `host` and `replicas` stay null where the model has no use for them.
[[nodiscard]] Channels open_channels(Communicator& world, const RankModel& model,
                                     const std::vector<TableGroup>& groups);

}  // namespace shardsim
