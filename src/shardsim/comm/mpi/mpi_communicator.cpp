#include <algorithm>
#include <numeric>
#include <span>
#include <vector>

#include "shardsim/comm/communicator.h"
#include "shardsim/comm/matching.h"
#include "shardsim/comm/mpi/job.h"
#include "shardsim/comm/transfers.h"
#include "shardsim/core/random.h"
#include "shardsim/device/gpu.h"
#include "shardsim/device/host_work.h"

// A collective has up to three rounds. Members swap headers, and each checks all of them. Counts
// are checked by their receiver alone, so where there are segments a second, empty message says
// that it found none wrong. Only then does the payload move.
namespace shardsim::mpi {
namespace {

/// Sends and receives that are under way together, each cut into chunks that MPI can count.
class ChunkedTransfers final : public Transfers {
 public:
  ChunkedTransfers(Job& job, const Rendezvous& rendezvous, Rank member, std::span<const int> tags)
      : job_(job), rendezvous_(rendezvous), own_tag_(tags[member]), tags_(tags) {}

  void send(Rank member, const std::byte* from, std::size_t size_bytes) override {
    start(MPI_Isend, "MPI_Isend", member, own_tag_, from, size_bytes);
  }
  void receive(Rank member, std::byte* to, std::size_t size_bytes) override {
    start(MPI_Irecv, "MPI_Irecv", member, tags_[member], to, size_bytes);
  }
  void finish() override {
    job_.await_payload(rendezvous_, requests_, peers_);
    requests_.clear();
    peers_.clear();
  }

  void copy(std::byte* to, const std::byte* from, std::size_t size_bytes) override {
    copy_payload(to, from, size_bytes);
  }
  void add(ElementType type, std::byte* sums, const std::byte* terms,
           std::size_t size_bytes) override {
    add_elements(type, sums, terms, size_bytes);
  }
  std::byte* scratch(std::size_t size_bytes) override {
    scratch_ = std::make_unique_for_overwrite<std::byte[]>(size_bytes);
    return scratch_.get();
  }

 private:
  template <typename Call, typename Byte>
  void start(Call call, const char* name, Rank member, int tag, Byte* data,
             std::size_t size_bytes) {
    const std::size_t chunk_bytes = job_.options().chunk_bytes;
    const Rank peer = rendezvous_.world_ranks[member];
    const auto lock = job_.lock_mpi();
    for (std::size_t at = 0; at < size_bytes; at += chunk_bytes) {
      const auto count = static_cast<int>(std::min(chunk_bytes, size_bytes - at));
      peers_.push_back(peer);
      require_success(
          call(data + at, count, MPI_BYTE, peer, tag, job_.comm(), &requests_.emplace_back()),
          name);
    }
  }

  Job& job_;
  const Rendezvous& rendezvous_;
  int own_tag_;
  std::span<const int> tags_;
  std::vector<MPI_Request> requests_;
  std::vector<Rank> peers_;
  std::unique_ptr<std::byte[]> scratch_;
};

/// Moves it through MPI itself. `tags` has, by member, the tag that it sends with.
void move_host_payload(Job& job, const Rendezvous& rendezvous, const Payload& payload,
                       std::span<const int> tags) {
  ChunkedTransfers transfers(job, rendezvous, payload.member, tags);
  move_payload(transfers, payload);
}

/// The same for a GPU's memory, so that MPI need not be CUDA-aware.
void move_through_host_copies(Job& job, const Rendezvous& rendezvous, const Payload& payload,
                              std::span<const int> tags, Gpu& gpu) {
  const Collective& collective = payload.collective;
  const std::size_t sent_bytes = payload.send == nullptr ? 0 : collective.send.size_bytes;
  std::vector<std::byte> sent(sent_bytes);
  std::vector<std::byte> received(collective.receive.size_bytes);
  gpu.run_now([&](GpuQueue& queue) { queue.download(sent.data(), payload.send, sent_bytes); });
  move_host_payload(
      job, rendezvous,
      {collective, sent.data(), received.data(), payload.member, payload.member_count}, tags);
  gpu.run_now(
      [&](GpuQueue& queue) { queue.upload(payload.receive, received.data(), received.size()); });
}

/// What a member says of its side of a collective to one other member.
struct Header {
  std::string group;
  std::string label;
  CollectiveSummary summary;  ///< Its label is left for the reader to point at `label`.
  int payload_tag = 0;
  std::vector<Segment> sent;
};

Header read_header(ControlMessage& control, Rank world_rank) {
  return {.group = control.get_list<std::string>(),
          .label = control.get_list<std::string>(),
          .summary = {.world_rank = world_rank,
                      .kind = control.get<CollectiveKind>(),
                      .type = control.get<ElementType>(),
                      .root = control.get<Rank>(),
                      .step = control.get<std::int64_t>(),
                      .count = control.get<std::int64_t>()},
          .payload_tag = control.get<int>(),
          .sent = control.get_list<std::vector<Segment>>()};
}

/// One member's place in a group, which its work keeps after the communicator has gone.
struct MpiGroup {
  MpiGroup(std::shared_ptr<Job> shared_job, std::string group_name, std::vector<Rank> ranks,
           std::uint64_t group_key, std::shared_ptr<GpuTransport> gpu_transport)
      : job(std::move(shared_job)),
        transport(std::move(gpu_transport)),
        name(std::move(group_name)),
        world_ranks(std::move(ranks)),
        key(group_key),
        member(
            static_cast<Rank>(std::ranges::find(world_ranks, job->rank()) - world_ranks.begin())),
        payload_tag(job->new_payload_tag()) {}

  std::shared_ptr<Job> job;
  std::shared_ptr<GpuTransport> transport;  ///< Null if MPI moves the payloads too.
  std::string name;
  std::vector<Rank> world_ranks;
  std::uint64_t key;
  Rank member;
  int payload_tag;
  std::atomic<std::int64_t> finished_count = 0;
};

std::vector<Header> swap_headers(const MpiGroup& group, const Rendezvous& rendezvous,
                                 const Collective& collective) {
  const CollectiveSummary own = summarize(collective, group.member, group.world_ranks);
  SegmentCursor sent(collective.send_segments, collective.type);
  std::vector<ControlMessage> controls =
      group.job->swap_messages(rendezvous, [&](Rank member, ControlMessage& control) {
        control.put_list(group.name).put_list(own.label);
        control.put(own.kind).put(own.type).put(own.root).put(own.step).put(own.count);
        control.put(group.payload_tag).put_list(sent.take(member).segments);
      });
  std::vector<Header> headers(controls.size());
  for (std::size_t member = 0; member < controls.size(); ++member) {
    headers[member] = read_header(controls[member], group.world_ranks[member]);
    headers[member].summary.label = headers[member].label;
  }
  return headers;
}

// Returns each member's payload tag.
std::vector<int> agree(const MpiGroup& group, const Rendezvous& rendezvous,
                       const Collective& collective) {
  const std::vector<Header> headers = swap_headers(group, rendezvous, collective);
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
  static_cast<void>(
      group.job->swap_messages(rendezvous, [](Rank /*member*/, ControlMessage& /*empty*/) {}));
  return tags;
}

void run_collective(MpiGroup& group, std::int64_t position, const Payload& payload, Gpu* gpu,
                    GpuQueue* queue) try {
  const Collective& collective = payload.collective;
  const Rendezvous rendezvous{
      group.key, group.world_ranks,
      describe_collective(collective.kind, collective.label, collective.step, group.name),
      collective.step};
  if (group.finished_count != position) {
    throw InvariantError(rendezvous.description +
                         " began before the group's previous collective had ended; collectives "
                         "that overlap on two streams need two communicators");
  }
  const std::vector<int> tags = agree(group, rendezvous, collective);
  ++group.job->matched_collectives;
  if (queue == nullptr && gpu != nullptr) {
    move_through_host_copies(*group.job, rendezvous, payload, tags, *gpu);
  } else if (queue == nullptr) {
    move_host_payload(*group.job, rendezvous, payload, tags);
  } else {
    Rendezvous transfer = rendezvous;
    transfer.description = "the GPUs' part of " + rendezvous.description;
    group.transport->move(*queue, payload, group.world_ranks,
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
    auto run = [group = group_, position = enqueued_count_++, side = std::move(collective), send,
                receive, gpu = gpu_of(work), member_count = size()](GpuQueue* queue) {
      run_collective(*group, position, {side, send, receive, group->member, member_count},
                     gpu.get(), queue);
    };
    if (group_->transport) {
      work.launch = [run = std::move(run)](GpuQueue& queue) { run(&queue); };
      group_->transport->enqueue(stream, std::move(work));
    } else {
      enqueue_on_host(stream, std::move(work),
                      [run = std::move(run)](HostAccess&) { run(nullptr); });
    }
  }

  // Members work out the key alone, from what they agree on, so nobody waits here.
  std::unique_ptr<Communicator> subgroup(const std::vector<Rank>& members,
                                         const std::string& name) override {
    std::vector<Rank> ranks = subgroup_world_ranks(group_->world_ranks, members, rank());
    Random key = Random(group_->key).at(subgroup_counts_[members]++);
    for (const Rank member : members) key = key.at(member);
    return std::make_unique<MpiCommunicator>(std::make_shared<MpiGroup>(
        group_->job, name, std::move(ranks), key.bits(), group_->transport));
  }

 private:
  std::shared_ptr<MpiGroup> group_;
  std::int64_t enqueued_count_ = 0;
  std::map<std::vector<Rank>, std::int64_t> subgroup_counts_;
};

}  // namespace

std::unique_ptr<Communicator> make_world_communicator(std::shared_ptr<Job> job, std::uint64_t key,
                                                      std::shared_ptr<GpuTransport> transport) {
  std::vector<Rank> ranks(job->size());
  std::iota(ranks.begin(), ranks.end(), 0);
  return std::make_unique<MpiCommunicator>(std::make_shared<MpiGroup>(
      std::move(job), "world", std::move(ranks), key, std::move(transport)));
}

}  // namespace shardsim::mpi
