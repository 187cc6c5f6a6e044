#include "shardsim/comm/communicator.h"

#include <array>
#include <utility>

#include "shardsim/comm/matching.h"

namespace shardsim {
namespace {

class SingleRankCommunicator final : public Communicator {
 public:
  explicit SingleRankCommunicator(std::string name) : name_(std::move(name)) {}

  Rank rank() const override { return 0; }
  std::int32_t size() const override { return 1; }

  void enqueue(Stream& stream, Collective collective) override {
    validate_collective(collective, 0, 1);
    if (is_segmented(collective.kind)) {
      const CollectiveSummary self = summarize(collective, 0, std::array<Rank, 1>{0});
      require_same_counts(name_, self, collective.send_segments, self, collective.receive_segments,
                          collective.table_names.get());
    }
    Work work = work_of(collective, 0);
    const std::size_t size_bytes = work.writes.empty() ? 0 : collective.receive.size_bytes;
    work.run = [from = data_of(collective.send), to = data_of(collective.receive), size_bytes] {
      copy_payload(to, from, size_bytes);
    };
    stream.enqueue(std::move(work));
  }

  std::unique_ptr<Communicator> subgroup(const std::vector<Rank>& members,
                                         const std::string& name) override {
    static_cast<void>(subgroup_world_ranks({0}, members, 0));
    return std::make_unique<SingleRankCommunicator>(name);
  }

 private:
  std::string name_;
};

}  // namespace

std::size_t size_bytes_of(ElementType type) {
  static constexpr std::array<std::size_t, 7> kSizes = {1, 4, 8, 2, 2, 4, 8};
  return kSizes.at(static_cast<std::size_t>(type));
}

CollectiveMismatchError::CollectiveMismatchError(const std::string& message,
                                                 std::vector<Rank> ranks, std::int64_t step,
                                                 std::string table)
    : InvariantError(message), ranks_(std::move(ranks)), step_(step), table_(std::move(table)) {}

RankLostError::RankLostError(const std::string& message, std::vector<Rank> ranks, std::int64_t step)
    : std::runtime_error(message), ranks_(std::move(ranks)), step_(step) {}

std::unique_ptr<Communicator> make_single_rank_communicator() {
  return std::make_unique<SingleRankCommunicator>("world");
}

}  // namespace shardsim
