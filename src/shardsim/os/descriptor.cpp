#include "shardsim/os/descriptor.h"

#include <fcntl.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <system_error>

namespace shardsim {

void Descriptor::reset(int number) {
  if (number_ >= 0) ::close(number_);
  number_ = number;
}

void open_pipe(Descriptor& reader, Descriptor& writer) {
  std::array<int, 2> ends{};
  if (::pipe2(ends.data(), O_CLOEXEC) != 0) throw std::system_error(errno, std::generic_category());
  reader.reset(ends[0]);
  writer.reset(ends[1]);
}

void open_socket_pair(Descriptor& one, Descriptor& other) {
  std::array<int, 2> ends{};
  if (::socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    throw std::system_error(errno, std::generic_category());
  }
  one.reset(ends[0]);
  other.reset(ends[1]);
}

bool write_all(int descriptor, std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t count = ::write(descriptor, bytes.data(), bytes.size());
    if (count == 0) errno = ENOSPC;
    if (count <= 0 && errno != EINTR) return false;
    if (count > 0) bytes.remove_prefix(count);
  }
  return true;
}

bool read_all(int descriptor, std::span<char> bytes, std::optional<std::int64_t> offset) {
  for (std::int64_t done = 0; done < std::ssize(bytes);) {
    const std::span<char> rest = bytes.subspan(done);
    const ssize_t count = offset ? ::pread(descriptor, rest.data(), rest.size(), *offset + done)
                                 : ::read(descriptor, rest.data(), rest.size());
    if (count == 0) errno = 0;
    if (count <= 0 && errno != EINTR) return false;
    if (count > 0) done += count;
  }
  return true;
}

}  // namespace shardsim
