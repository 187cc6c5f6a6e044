#include "tests/stand_ins/nccl/wire.h"

#include <unistd.h>

#include <array>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <map>
#include <sstream>

#include "shardsim/runtime/simt/machine.h"

namespace nccl_stand_in {
namespace {

std::string path_of(const std::string& name) { return folder() + "/" + name; }

std::size_t size_bytes_of(const Transfer& transfer) {
  constexpr std::array<std::size_t, 12> kSizes = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};
  return transfer.count * kSizes.at(transfer.type);
}

std::string shape_of(const Transfer& transfer) {
  return std::to_string(transfer.count) + " of type " + std::to_string(transfer.type);
}

std::string next_file_of(const Transfer& transfer) {
  static std::map<std::string, std::int64_t> counts;
  const bool is_send = transfer.from != nullptr;
  const std::string route = std::to_string(is_send ? transfer.own_device : transfer.peer_device) +
                            "-to-" +
                            std::to_string(is_send ? transfer.peer_device : transfer.own_device);
  return route + "-" + std::to_string(counts[path_of(route) + (is_send ? "s" : "r")]++);
}

bool try_to_receive(const Transfer& transfer, const std::string& file) {
  const std::optional<std::string> message = contents(file);
  if (!message) return false;
  std::istringstream parts(*message);
  std::string communicator;
  std::string shape;
  std::getline(std::getline(parts, communicator), shape);
  if (communicator != transfer.communicator) {
    throw Violation{ncclInvalidUsage, "two devices launch on communicators in different orders"};
  }
  if (shape != shape_of(transfer)) {
    throw Violation{ncclInvalidUsage,
                    "a send of " + shape + " meets a receive of " + shape_of(transfer)};
  }
  parts.read(shardsim::sim::simt::reach(static_cast<char*>(transfer.to)),
             static_cast<std::streamsize>(size_bytes_of(transfer)));
  ::unlink(path_of(file).c_str());
  return true;
}

}  // namespace

std::string folder() {
  const char* const name = std::getenv("NCCL_STAND_IN_FOLDER");
  return name == nullptr ? "" : name;
}

void log(const std::string& line) {
  if (!folder().empty()) std::ofstream(path_of("log"), std::ios::app) << line + "\n";
}

bool publish(const std::string& name, const std::string& bytes) {
  const std::string draft = path_of("draft-" + std::to_string(::getpid()));
  std::ofstream(draft, std::ios::binary) << bytes;
  const bool is_new = ::link(draft.c_str(), path_of(name).c_str()) == 0;
  ::unlink(draft.c_str());
  return is_new;
}

std::optional<std::string> contents(const std::string& name) {
  const std::ifstream file(path_of(name), std::ios::binary);
  if (!file) return std::nullopt;
  std::ostringstream bytes;
  bytes << file.rdbuf();
  return bytes.str();
}

Kernel::Kernel(const std::vector<Transfer>& transfers) {
  steps_.reserve(transfers.size());
  for (const Transfer& transfer : transfers) steps_.push_back({transfer, next_file_of(transfer)});
}

bool Kernel::advance() {
  for (const auto& [transfer, file] : steps_) {
    if (has_started_ || transfer.from == nullptr) continue;
    publish(file,
            transfer.communicator + "\n" + shape_of(transfer) + "\n" +
                std::string(shardsim::sim::simt::reach(static_cast<const char*>(transfer.from)),
                            size_bytes_of(transfer)));
  }
  has_started_ = true;
  std::erase_if(steps_, [](const Step& step) {
    return step.transfer.from != nullptr ? ::access(path_of(step.file).c_str(), F_OK) != 0
                                         : try_to_receive(step.transfer, step.file);
  });
  return steps_.empty();
}

}  // namespace nccl_stand_in
