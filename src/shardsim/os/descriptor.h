#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

namespace shardsim {

/// Owns a file descriptor, or nothing if its number is negative.
class Descriptor {
 public:
  explicit Descriptor(int number = -1) : number_(number) {}
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor() { reset(); }

  [[nodiscard]] int get() const { return number_; }
  void reset(int number = -1);

 private:
  int number_;
};

/// The ends are closed on exec. Both functions throw std::system_error.
void open_pipe(Descriptor& reader, Descriptor& writer);
void open_socket_pair(Descriptor& one, Descriptor& other);

/// False, with errno set, if not all of the bytes could be written. It allocates nothing.
bool write_all(int descriptor, std::string_view bytes);
/// Fills `bytes`, from `offset` on if one is given. False if it cannot; errno is then 0 if
/// the input has ended.
[[nodiscard]] bool read_all(int descriptor, std::span<char> bytes,
                            std::optional<std::int64_t> offset = {});

}  // namespace shardsim
