#include <algorithm>
#include <numeric>

#include "shardsim/comm/gpu_carrier.h"
#include "shardsim/comm/matching.h"
#include "shardsim/comm/mpi/job.h"
#include "shardsim/comm/mpi/payload.h"
#include "shardsim/core/random.h"

// A collective has up to three rounds. Members swap headers, and each checks all of them. Counts
// are checked by their receiver alone, so where there are segments a second, empty letter says that
// it found none wrong. Only then does the payload move.
namespace shardsim::mpi {
namespace {

/// What a member says of its side of a collective to one other member.
struct Header {
  std::string group;
  std::string label;
  CollectiveSummary summary;  ///< Its label is left for the reader to point at `label`.
  int payload_tag = 0;
  std::vector<Segment> sent;
};

Header read_header(Letter& letter, Rank world_rank) {
  return {.group = letter.get_list<std::string>(),
          .label = letter.get_list<std::string>(),
          .summary = {.world_rank = world_rank,
                      .kind = letter.get<CollectiveKind>(),
                      .type = letter.get<ElementType>(),
                      .root = letter.get<Rank>(),
                      .step = letter.get<std::int64_t>(),
                      .count = letter.get<std::int64_t>()},
          .payload_tag = letter.get<int>(),
          .sent = letter.get_list<std::vector<Segment>>()};
}

/// One member's place in a group, which its work keeps after the communicator has gone.
struct MpiGroup {
  MpiGroup(std::shared_ptr<Job> shared_job, std::string group_name, std::vector<Rank> ranks,
           std::uint64_t group_key, std::shared_ptr<GpuCarrier> gpu_carrier)
      : job(std::move(shared_job)),
        carrier(std::move(gpu_carrier)),
        name(std::move(group_name)),
        world_ranks(std::move(ranks)),
        key(group_key),
        member(
            static_cast<Rank>(std::ranges::find(world_ranks, job->rank()) - world_ranks.begin())),
        payload_tag(job->new_payload_tag()) {}

  std::shared_ptr<Job> job;
  std::shared_ptr<GpuCarrier> carrier;  ///< Null if MPI moves the payloads too.
  std::string name;
  std::vector<Rank> world_ranks;
  std::uint64_t key;
  Rank member;
  int payload_tag;
  std::atomic<std::int64_t> finished_count = 0;
};

std::vector<Header> swap_headers(const MpiGroup& group, const Meeting& meeting,
                                 const Collective& collective) {
  const CollectiveSummary own = summarize(collective, group.member, group.world_ranks);
  SegmentCursor sent(collective.send_segments, collective.type);
  std::vector<Letter> letters = group.job->swap_letters(meeting, [&](Rank member, Letter& letter) {
    letter.put_list(group.name).put_list(own.label);
    letter.put(own.kind).put(own.type).put(own.root).put(own.step).put(own.count);
    letter.put(group.payload_tag).put_list(sent.take(member).segments);
  });
  std::vector<Header> headers(letters.size());
  for (std::size_t member = 0; member < letters.size(); ++member) {
    headers[member] = read_header(letters[member], group.world_ranks[member]);
    headers[member].summary.label = headers[member].label;
  }
  return headers;
}

// Returns each member's payload tag.
std::vector<int> agree(const MpiGroup& group, const Meeting& meeting,
                       const Collective& collective) {
  const std::vector<Header> headers = swap_headers(group, meeting, collective);
  std::vector<int> tags;
  for (const Header& header : headers) {
    require_same_group_name(headers[0].summary.world_rank, headers[0].group,
                            header.summary.world_rank, header.group);
    require_same_collective(group.name, headers[0].summary, header.summary);
    tags.push_back(header.payload_tag);
  }
  if (!is_segmented(collective.kind)) return tags;
  SegmentCursor expected(collective.receive_segments, collective.type);
  for (Rank member = 0; member < count_of(headers); ++member) {
    require_same_counts(group.name, headers[member].summary, headers[member].sent,
                        headers[group.member].summary, expected.take(member).segments,
                        collective.table_names.get());
  }
  static_cast<void>(group.job->swap_letters(meeting, [](Rank /*member*/, Letter& /*empty*/) {}));
  return tags;
}

bool lies_on_gpu(const Region& region) {
  return region.allocation != nullptr && region.allocation->gpu_memory() != nullptr;
}

void run_collective(MpiGroup& group, std::int64_t position, const Payload& payload, bool is_on_gpu,
                    GpuQueue* queue) try {
  const Collective& collective = payload.collective;
  const Meeting meeting{
      group.key, group.world_ranks,
      describe_collective(collective.kind, collective.label, collective.step, group.name),
      collective.step};
  if (group.finished_count != position) {
    throw InvariantError(meeting.description +
                         " began before the group's previous collective had ended; collectives "
                         "that overlap on two streams need two communicators");
  }
  const std::vector<int> tags = agree(group, meeting, collective);
  ++group.job->matched_collectives;
  if (queue == nullptr && is_on_gpu) {
    move_through_host_copies(*group.job, meeting, payload, tags);
  } else if (queue == nullptr) {
    move_host_payload(*group.job, meeting, payload, tags);
  } else {
    Meeting transfer = meeting;
    transfer.description = "the GPUs' part of " + meeting.description;
    group.carrier->move(*queue, payload, group.world_ranks,
                        [&](std::span<const Rank> peers, const std::function<bool()>& is_done) {
                          group.job->await_condition(transfer, peers, is_done);
                        });
  }
  ++group.finished_count;
} catch (const std::exception&) {
  group.job->fail(std::current_exception());
  throw;
}

class MpiCommunicator final : public Communicator {
 public:
  explicit MpiCommunicator(std::shared_ptr<MpiGroup> group) : group_(std::move(group)) {}

  Rank rank() const override { return group_->member; }
  std::int32_t size() const override { return static_cast<Rank>(group_->world_ranks.size()); }

  void enqueue(Stream& stream, Collective collective) override {
    validate_collective(collective, rank(), size());
    Work work = work_of(collective, rank());
    const std::byte* const send = data_of(collective.send);
    std::byte* const receive = data_of(collective.receive);
    const bool is_on_gpu = lies_on_gpu(collective.send) || lies_on_gpu(collective.receive);
    auto run = [group = group_, position = enqueued_count_++, side = std::move(collective), send,
                receive, is_on_gpu, member_count = size()](GpuQueue* queue) {
      run_collective(*group, position, {side, send, receive, group->member, member_count},
                     is_on_gpu, queue);
    };
    if (group_->carrier) {
      work.launch = [run = std::move(run)](GpuQueue& queue) { run(&queue); };
      group_->carrier->enqueue(stream, std::move(work));
    } else {
      work.run = [run = std::move(run)] { run(nullptr); };
      stream.enqueue(std::move(work));
    }
  }

  // Members work out the key alone, from what they agree on, so nobody waits here.
  std::unique_ptr<Communicator> subgroup(const std::vector<Rank>& members,
                                         const std::string& name) override {
    std::vector<Rank> ranks = subgroup_world_ranks(group_->world_ranks, members, rank());
    Random key = Random(group_->key).at(subgroup_counts_[members]++);
    for (const Rank member : members) key = key.at(member);
    return std::make_unique<MpiCommunicator>(std::make_shared<MpiGroup>(
        group_->job, name, std::move(ranks), key.bits(), group_->carrier));
  }

 private:
  std::shared_ptr<MpiGroup> group_;
  std::int64_t enqueued_count_ = 0;
  std::map<std::vector<Rank>, std::int64_t> subgroup_counts_;
};

}  // namespace

std::unique_ptr<Communicator> make_world_communicator(std::shared_ptr<Job> job, std::uint64_t key,
                                                      std::shared_ptr<GpuCarrier> carrier) {
  std::vector<Rank> ranks(job->size());
  std::iota(ranks.begin(), ranks.end(), 0);
  return std::make_unique<MpiCommunicator>(std::make_shared<MpiGroup>(
      std::move(job), "world", std::move(ranks), key, std::move(carrier)));
}

}  // namespace shardsim::mpi
