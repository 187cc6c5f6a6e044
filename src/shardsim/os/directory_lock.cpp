#include "shardsim/os/directory_lock.h"

#include <chrono>
#include <filesystem>
#include <thread>
#include <utility>

#include "shardsim/os/interruption.h"

namespace shardsim {
namespace {

std::optional<DirectoryLocks> try_lock_directories(FileSystem& files, const DirectoryUse& use) {
  DirectoryLocks locks;
  if (use.written) {
    locks.written = files.try_lock(*use.written, LockMode::Exclusive);
    if (!locks.written) return std::nullopt;
  }
  std::error_code absent;
  if (use.read && !std::filesystem::equivalent(*use.read, use.written.value_or(""), absent)) {
    locks.read = files.try_lock(*use.read, LockMode::Shared);
    if (!locks.read) return std::nullopt;
  }
  return locks;
}

}  // namespace

DirectoryLocks lock_directories(FileSystem& files, const DirectoryUse& use) {
  if (use.written) files.make_directory(*use.written);
  while (true) {
    if (std::optional<DirectoryLocks> locks = try_lock_directories(files, use)) {
      return std::move(*locks);
    }
    refuse_if_interrupted();
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
  }
}

}  // namespace shardsim
