#pragma once

#include <memory>
#include <optional>
#include <string>

#include "shardsim/os/file_system.h"

namespace shardsim {

struct DirectoryUse {
  std::optional<std::string> read;     ///< Shared with other readers.
  std::optional<std::string> written;  ///< Made if it is missing. It may be the same as `read`.
};

struct DirectoryLocks {
  std::unique_ptr<DirectoryLock> read;
  std::unique_ptr<DirectoryLock> written;
};

/// Waits until it has both locks. It holds neither while it waits, so two jobs that each read what
/// the other writes cannot deadlock. Of the ranks of a job, only one may call it.
[[nodiscard]] DirectoryLocks lock_directories(FileSystem& files, const DirectoryUse& use);

}  // namespace shardsim
