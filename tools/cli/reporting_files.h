#pragma once

#include <cstdint>
#include <optional>

#include "shardsim/os/file_system.h"
#include "tools/cli/console.h"

namespace shardsim::cli {

/// The machine's files, with the bytes that a checkpoint has read and written as progress, and a
/// note when it waits for a lock. Only one thread at a time may use it.
class ReportingFiles final : public FileSystem {
 public:
  explicit ReportingFiles(Console& console, bool shows_bytes = true)
      : console_(console), shows_bytes_(shows_bytes), progress_(console) {}

  /// Collective over any job. Takes the locks now and keeps them, for a command that reads a
  /// checkpoint more than once, or reads back what it saved. It must use no other directories.
  void keep_locked(const DirectoryUse& use);

  std::unique_ptr<FileReader> open(const std::string& path) override;
  std::unique_ptr<FileWriter> create(const std::string& path) override;

  std::vector<std::string> list(const std::string& directory) override {
    return files_.list(directory);
  }
  void make_directory(const std::string& directory) override { files_.make_directory(directory); }
  void rename(const std::string& from, const std::string& to) override { files_.rename(from, to); }
  void remove(const std::string& path) override { files_.remove(path); }
  void sync_directory(const std::string& directory) override { files_.sync_directory(directory); }
  std::unique_ptr<DirectoryLock> try_lock(const std::string& directory, LockMode mode) override;

 private:
  class Reader;
  class Writer;

  void add(std::int64_t& total, std::int64_t bytes);

  FileSystem& files_ = local_file_system();
  Console& console_;
  bool shows_bytes_;
  bool has_waited_ = false;
  std::optional<DirectoryLocks> kept_locks_;
  Progress progress_;
  std::int64_t read_bytes_ = 0;
  std::int64_t written_bytes_ = 0;
};

}  // namespace shardsim::cli
