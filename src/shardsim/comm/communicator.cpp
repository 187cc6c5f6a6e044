#include "shardsim/comm/communicator.h"

#include <array>
#include <cstdint>
#include <cstring>
#include <functional>
#include <utility>

#include "shardsim/comm/matching.h"
#include "shardsim/core/half.h"
#include "shardsim/device/host_work.h"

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
    const std::byte* const from = data_of(collective.send);
    std::byte* const to = data_of(collective.receive);
    if (gpu_of(work)) {
      work.launch = launch_of_copy(to, from, to == from ? 0 : size_bytes, nullptr);
    } else {
      work.run = [=] { copy_payload(to, from, size_bytes); };
    }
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

// A region may start at any byte, so elements are copied in and out.
template <typename T, typename Add = std::plus<T>>
void add_as(std::byte* sums, const std::byte* terms, std::size_t size_bytes, Add add = {}) {
  for (std::size_t at = 0; at < size_bytes; at += sizeof(T)) {
    T sum;
    T term;
    std::memcpy(&sum, sums + at, sizeof(T));
    std::memcpy(&term, terms + at, sizeof(T));
    sum = add(sum, term);
    std::memcpy(sums + at, &sum, sizeof(T));
  }
}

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

void add_elements(ElementType type, std::byte* sums, const std::byte* terms,
                  std::size_t size_bytes) {
  switch (type) {
    case ElementType::Byte:
      return add_as<std::uint8_t>(sums, terms, size_bytes);
    case ElementType::Int32:
      return add_as<std::uint32_t>(sums, terms, size_bytes);
    case ElementType::Int64:
      return add_as<std::uint64_t>(sums, terms, size_bytes);
    case ElementType::Fp16:
      return add_as<std::uint16_t>(sums, terms, size_bytes, [](std::uint16_t a, std::uint16_t b) {
        return to_fp16(from_fp16(a) + from_fp16(b));
      });
    case ElementType::Bf16:
      return add_as<std::uint16_t>(sums, terms, size_bytes, [](std::uint16_t a, std::uint16_t b) {
        return to_bf16(from_bf16(a) + from_bf16(b));
      });
    case ElementType::Fp32:
      return add_as<float>(sums, terms, size_bytes);
    case ElementType::Fp64:
      return add_as<double>(sums, terms, size_bytes);
  }
}

}  // namespace shardsim
