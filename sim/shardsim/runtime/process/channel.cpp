#include "shardsim/runtime/process/channel.h"

#include <fmt/core.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstddef>
#include <cstring>

#include "shardsim/core/error.h"

namespace shardsim::sim::runtime {
namespace {

using MessageSizes = std::array<std::uint64_t, 2>;

[[noreturn]] void refuse_socket() {
  throw EnvironmentError(
      fmt::format("the ranks cannot be connected: {}\n  Use fewer ranks, or raise `ulimit -n`.",
                  std::strerror(errno)));
}

// Unlike `write`, it raises no SIGPIPE.
void send_bytes(int descriptor, std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t count = ::send(descriptor, bytes.data(), bytes.size(), MSG_NOSIGNAL);
    if (count < 0 && errno != EINTR) return;
    bytes.remove_prefix(std::max<ssize_t>(count, 0));
  }
}

}  // namespace

std::optional<Message> Channel::receive() {
  MessageSizes sizes{};
  if (read_all(descriptor(), {reinterpret_cast<char*>(sizes.data()), sizeof sizes})) {
    std::string header(sizes[0], '\0');
    auto payload = std::make_shared<std::string>(sizes[1], '\0');
    if (read_all(descriptor(), header) && read_all(descriptor(), *payload)) {
      return Message{Json::parse(header), std::move(payload)};
    }
  }
  descriptor_.reset();
  return std::nullopt;
}

void Channel::send(const Json& header, std::span<const std::string_view> payload) {
  const std::string text = json_line(header);
  MessageSizes sizes = {text.size(), 0};
  for (const std::string_view piece : payload) sizes[1] += piece.size();
  constexpr std::size_t kMostGatheredBytes = std::size_t{1} << 16U;
  std::string gathered = std::string(reinterpret_cast<char*>(sizes.data()), sizeof sizes) + text;
  for (const std::string_view piece : payload) {
    if (gathered.size() + piece.size() <= kMostGatheredBytes) {
      gathered += piece;
      continue;
    }
    send_bytes(descriptor(), std::exchange(gathered, {}));
    send_bytes(descriptor(), piece);
  }
  send_bytes(descriptor(), gathered);
}

Listener::Listener() : descriptor_(::socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0)) {
  sockaddr_un name{.sun_family = AF_UNIX};
  auto* const generic = reinterpret_cast<sockaddr*>(&name);
  socklen_t size = sizeof name;
  // Given no name, Linux picks an abstract one that is free.
  if (::bind(descriptor(), generic, sizeof name.sun_family) != 0 ||
      ::listen(descriptor(), SOMAXCONN) != 0 || ::getsockname(descriptor(), generic, &size) != 0) {
    refuse_socket();
  }
  address_.assign(&name.sun_path[1], size - offsetof(sockaddr_un, sun_path) - 1);
}

std::unique_ptr<Channel> Listener::accept() {
  const int accepted = ::accept4(descriptor(), nullptr, nullptr, SOCK_CLOEXEC);
  if (accepted < 0) refuse_socket();
  ucred peer{};
  socklen_t size = sizeof peer;
  const bool is_known = ::getsockopt(accepted, SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0;
  auto channel = std::make_unique<Channel>(accepted, peer.pid);
  return is_known && peer.uid == ::geteuid() ? std::move(channel) : nullptr;
}

}  // namespace shardsim::sim::runtime
