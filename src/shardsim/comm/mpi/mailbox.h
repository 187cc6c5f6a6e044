#pragma once

#include <mpi.h>

#include <cstddef>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <span>
#include <type_traits>
#include <vector>

#include "shardsim/core/error.h"
#include "shardsim/core/index.h"

namespace shardsim::mpi {

/// A small message between ranks that run the same program. Values are read in the order written.
class ControlMessage {
 public:
  ControlMessage() = default;
  explicit ControlMessage(std::size_t size_bytes) : bytes_(size_bytes) {}

  [[nodiscard]] std::span<char> bytes() { return bytes_; }

  template <typename T>
  ControlMessage& put(T value) {
    static_assert(std::is_arithmetic_v<T> || std::is_enum_v<T>);
    return append(&value, sizeof(T));
  }
  /// A string, or a list of plain structs.
  template <typename List>
  ControlMessage& put_list(const List& list) {
    return put(list.size()).append(list.data(), list.size() * sizeof(*list.data()));
  }

  template <typename T>
  [[nodiscard]] T get() {
    T value{};
    extract(&value, sizeof(T));
    return value;
  }
  template <typename List>
  [[nodiscard]] List get_list() {
    List list;
    list.resize(get<std::size_t>());
    extract(list.data(), list.size() * sizeof(*list.data()));
    return list;
  }

 private:
  ControlMessage& append(const void* from, std::size_t size_bytes) {
    const std::size_t end = bytes_.size();
    bytes_.resize(end + size_bytes);
    if (size_bytes > 0) std::memcpy(bytes_.data() + end, from, size_bytes);
    return *this;
  }
  void extract(void* to, std::size_t size_bytes) {
    SHARDSIM_ASSERT(size_bytes <= bytes_.size() - read_bytes_);
    if (size_bytes > 0) std::memcpy(to, bytes_.data() + read_bytes_, size_bytes);
    read_bytes_ += size_bytes;
  }

  std::vector<char> bytes_;
  std::size_t read_bytes_ = 0;
};

/// Throws EnvironmentError, with MPI's own words, unless `status` is MPI_SUCCESS.
void require_success(int status, const char* call);

/// Whether the request is done. It never blocks.
[[nodiscard]] bool is_complete(MPI_Request& request);

/// Carries control messages on tag 0 without ever blocking. Those of one sender arrive in order.
class Mailbox {
 public:
  explicit Mailbox(MPI_Comm comm) : comm_(comm) {}

  void send(Rank to, ControlMessage control);
  /// Makes progress, and hands over each message that has arrived whole.
  void poll(const std::function<void(Rank, ControlMessage)>& deliver);
  [[nodiscard]] bool is_sending_to(Rank rank) const { return outgoing_.contains(rank); }

 private:
  struct Pending {
    ControlMessage control;
    MPI_Request request = MPI_REQUEST_NULL;
  };
  using PendingByRank = std::map<Rank, std::deque<Pending>>;

  static void remove_complete(PendingByRank& transfers,
                              const std::function<void(Rank, ControlMessage)>& deliver);

  MPI_Comm comm_;
  PendingByRank outgoing_;
  PendingByRank incoming_;
};

}  // namespace shardsim::mpi
