#pragma once

#include <cstddef>
#include <cstring>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include "shardsim/core/error.h"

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

}  // namespace shardsim::mpi
