// Each rule of the NCCL stand-in, tripped. One thread drives the ranks, each on a device of its
// own.
#include "tests/stand_ins/nccl/stand_in.h"

#include <gmock/gmock.h>
#include <nccl.h>

#include <array>
#include <thread>

#include "tests/mpi/job_harness.h"
#include "tests/support/scratch_folder.h"

namespace shardsim::test {
namespace {

using Comms = std::array<ncclComm_t, 2>;

class NcclStandIn : public testing::Test {
 protected:
  static ncclUniqueId new_id() {
    ncclUniqueId id{};
    EXPECT_EQ(ncclGetUniqueId(&id), ncclSuccess);
    return id;
  }

  static ncclResult_t init(ncclComm_t& comm, const ncclUniqueId& id, int rank, int device,
                           int rank_count = 2) {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    nccl_stand_in_set_device(device);
    return ncclCommInitRankConfig(&comm, rank_count, id, rank, &config);
  }

  /// The state of the last, after all have had ample time.
  static ncclResult_t settle(const Comms& comms) {
    ncclResult_t state = ncclInProgress;
    for (int round = 0; round < 9; ++round) {
      for (ncclComm_t comm : comms) EXPECT_EQ(ncclCommGetAsyncError(comm, &state), ncclSuccess);
    }
    return state;
  }

  static Comms ready_pair() {
    Comms comms{};
    const ncclUniqueId id = new_id();
    for (const int rank : {0, 1}) EXPECT_EQ(init(comms[rank], id, rank, rank), ncclInProgress);
    EXPECT_EQ(settle(comms), ncclSuccess);
    return comms;
  }

  ncclResult_t send(ncclComm_t comm, int peer = 1) {
    return ncclSend(out.data(), out.size(), ncclInt32, peer, comm, nullptr);
  }
  ncclResult_t receive(ncclComm_t comm, int peer = 0, std::size_t count = 2,
                       ncclDataType_t type = ncclInt32) {
    return ncclRecv(in.data(), count, type, peer, comm, nullptr);
  }

  static void expect_refusal(ncclResult_t result, const char* rule) {
    EXPECT_THAT(result, testing::AnyOf(ncclInvalidUsage, ncclInvalidArgument)) << rule;
    EXPECT_THAT(ncclGetLastError(nullptr), testing::HasSubstr(rule));
  }

  ScratchFolder folder;
  ScopedVariable variable{"NCCL_STAND_IN_FOLDER", folder.path().c_str()};
  std::array<int, 2> out = {7, 8};
  std::array<int, 2> in = {};
};

TEST_F(NcclStandIn, nothing_moves_until_the_outermost_group_ends) {
  const Comms comms = ready_pair();
  EXPECT_EQ(receive(comms[1]), ncclInProgress);
  ncclGroupStart();
  ncclGroupStart();
  EXPECT_EQ(send(comms[0]), ncclSuccess);
  EXPECT_EQ(ncclGroupEnd(), ncclSuccess);
  EXPECT_EQ(settle(comms), ncclInProgress);
  EXPECT_EQ(ncclGroupEnd(), ncclInProgress);
  EXPECT_EQ(settle(comms), ncclSuccess);
  EXPECT_EQ(in, out);
  expect_refusal(ncclGroupEnd(), "has no ncclGroupStart");
}

TEST_F(NcclStandIn, sends_that_no_one_receives_never_end) {
  const Comms comms = ready_pair();
  for (const int rank : {0, 1}) send(comms[rank], 1 - rank);
  EXPECT_EQ(settle(comms), ncclInProgress);
  expect_refusal(receive(comms[1]), "while ncclInProgress");
}

TEST_F(NcclStandIn, a_receive_needs_the_sends_count_and_type) {
  for (const bool differs_in_count : {true, false}) {
    const Comms comms = ready_pair();
    send(comms[0]);
    receive(comms[1], 0, differs_in_count ? 1 : 2, differs_in_count ? ncclInt32 : ncclFloat32);
    expect_refusal(settle(comms), "a send of 2 of type 2 meets a receive of");
    expect_refusal(receive(comms[1]), "can only be aborted");
    EXPECT_EQ(ncclCommAbort(comms[1]), ncclSuccess);
  }
}

TEST_F(NcclStandIn, devices_must_launch_in_one_order) {
  const Comms first = ready_pair();
  const Comms second = ready_pair();
  send(first[0]);
  send(second[0]);
  receive(second[1]);
  expect_refusal(settle({first[0], second[1]}), "in different orders");
}

TEST_F(NcclStandIn, initialisation_is_checked) {
  Comms comms{};
  const auto join = [&](int second_rank, int second_device, int second_count) {
    const ncclUniqueId id = new_id();
    init(comms[0], id, 0, 0);
    init(comms[1], id, second_rank, second_device, second_count);
    return settle(comms);
  };
  expect_refusal(join(1, 0, 2), "share a device");
  expect_refusal(join(0, 1, 2), "the same rank");
  expect_refusal(join(1, 1, 3), "how many");
  expect_refusal(init(comms[0], new_id(), 2, 0), "no such rank");
  expect_refusal(init(comms[0], {}, 0, 0), "not from ncclGetUniqueId");
  ncclConfig_t config{};
  expect_refusal(ncclCommInitRankConfig(comms.data(), 1, new_id(), 0, &config), "INITIALIZER");
  config = NCCL_CONFIG_INITIALIZER;
  expect_refusal(ncclCommInitRankConfig(comms.data(), 1, new_id(), 0, &config), "blocking");
  EXPECT_EQ(init(comms[0], new_id(), 0, 0), ncclInProgress);
  expect_refusal(send(comms[0]), "while ncclInProgress");
}

TEST_F(NcclStandIn, arguments_are_checked) {
  const Comms comms = ready_pair();
  expect_refusal(send(nullptr), "communicator is null");
  expect_refusal(send(comms[0], 2), "no such peer");
  expect_refusal(receive(comms[1], 0, 1, ncclNumTypes), "no such type");
  expect_refusal(ncclSend(nullptr, 1, ncclInt32, 1, comms[0], nullptr), "buffer is null");
  expect_refusal(send(comms[0], 0), "send to itself");
}

TEST_F(NcclStandIn, a_group_is_one_threads_and_of_one_kind) {
  const Comms comms = ready_pair();
  ncclGroupStart();
  send(comms[0]);
  std::thread([&] { expect_refusal(ncclCommAbort(comms[0]), "two threads"); }).join();
  expect_refusal(ncclCommAbort(comms[0]), "inside a group");
  expect_refusal(receive(comms[1]), "one communicator and one stream");
  ncclComm_t other = nullptr;
  init(other, new_id(), 0, 0);
  expect_refusal(ncclGroupEnd(), "mixes initialisation");
}

TEST_F(NcclStandIn, a_communicator_ends_once_and_in_order) {
  const Comms comms = ready_pair();
  expect_refusal(ncclCommDestroy(comms[1]), "without ncclCommFinalize");
  EXPECT_EQ(ncclCommFinalize(comms[1]), ncclInProgress);
  EXPECT_EQ(settle(comms), ncclInProgress);
  expect_refusal(ncclCommDestroy(comms[1]), "while ncclInProgress");
  ncclCommFinalize(comms[0]);
  EXPECT_EQ(settle(comms), ncclSuccess);
  expect_refusal(send(comms[0]), "after ncclCommFinalize");
  expect_refusal(ncclCommFinalize(comms[0]), "twice");
  EXPECT_EQ(ncclCommDestroy(comms[0]), ncclSuccess);
  EXPECT_EQ(ncclCommAbort(comms[1]), ncclSuccess);
  for (ncclComm_t comm : comms)
    expect_refusal(ncclCommAbort(comm), "after its abort or destruction");
}

TEST_F(NcclStandIn, faults_can_be_injected) {
  for (const auto& [fault, state] :
       {std::pair("stall 1 1", ncclInProgress), std::pair("error 1 1", ncclSystemError)}) {
    const ScopedVariable setting("NCCL_STAND_IN_FAULT", fault);
    const Comms comms = ready_pair();
    send(comms[0]);
    receive(comms[1]);
    EXPECT_EQ(settle(comms), state);
    EXPECT_NE(in, out);
  }
}

}  // namespace
}  // namespace shardsim::test
