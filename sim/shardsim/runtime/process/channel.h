#pragma once

#include <sys/types.h>

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "shardsim/os/descriptor.h"
#include "shardsim/os/json_values.h"

// How the threads of rank processes talk to the simulator: over Unix sockets with an abstract name,
// which use no network interface and leave no file or shared memory behind.
//
// A message is two native 64-bit sizes, a JSON object of the first size, and a payload of the
// second. python/shardsim/torch/link.py is the other side.
namespace shardsim::sim::runtime {

struct Message {
  Json header;
  std::shared_ptr<const std::string> payload;
};

class Channel {
 public:
  Channel(int descriptor, pid_t pid) : descriptor_(descriptor), pid_(pid) {}

  /// Negative once the process has hung up.
  [[nodiscard]] int descriptor() const { return descriptor_.get(); }
  [[nodiscard]] pid_t pid() const { return pid_; }

  /// Nothing if the process has hung up.
  [[nodiscard]] std::optional<Message> receive();
  /// A process that has gone shows in the next `receive`.
  void send(const Json& header, std::span<const std::string_view> payload = {});

 private:
  Descriptor descriptor_;
  pid_t pid_;
};

class Listener {
 public:
  /// Throws EnvironmentError if there can be no socket.
  Listener();

  /// The abstract name, without its leading zero byte.
  [[nodiscard]] const std::string& address() const { return address_; }
  [[nodiscard]] int descriptor() const { return descriptor_.get(); }
  /// Null for a process of another user.
  [[nodiscard]] std::unique_ptr<Channel> accept();

 private:
  Descriptor descriptor_;
  std::string address_;
};

}  // namespace shardsim::sim::runtime
