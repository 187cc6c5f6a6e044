#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "shardsim/os/file_system.h"

namespace shardsim::sim {

enum class WriteFault : std::uint8_t {
  None,
  FailedWrite,  ///< The operation fails, and later ones work.
  ShortWrite,   ///< A write takes only half of its bytes. Other operations are not affected.
  Crash,        ///< The operation and all later ones fail, until `restart`.
};

/// Files in memory, with faults. Paths are compared as they are spelled. For one thread.
class MemoryFileSystem final : public FileSystem {
 public:
  /// The fault strikes the `operation`-th call from now, counted from 0, that changes or syncs
  /// something.
  void arm(WriteFault fault, std::int64_t operation);
  [[nodiscard]] bool fault_has_struck() const { return operations_left_ < 0; }

  /// Loses power. `seed` decides which of the unsynced changes to names had reached the disk, in
  /// any combination, and how much of each file's unsynced end.
  void restart(std::uint64_t seed);

  /// The bytes of an existing file.
  [[nodiscard]] std::string& contents(const std::string& path) { return names_.at(path)->bytes; }
  [[nodiscard]] std::int64_t bytes_read() const { return bytes_read_; }

  std::unique_ptr<FileReader> open(const std::string& path) override;
  std::vector<std::string> list(const std::string& directory) override;
  void make_directory(const std::string& directory) override;
  std::unique_ptr<FileWriter> create(const std::string& path) override;
  void rename(const std::string& from, const std::string& to) override;
  void remove(const std::string& path) override;
  void sync_directory(const std::string& directory) override;
  /// Always granted, since no other job can reach these files.
  std::unique_ptr<DirectoryLock> try_lock(const std::string& /*directory*/,
                                          LockMode /*mode*/) override {
    return std::make_unique<DirectoryLock>();
  }

 private:
  class Handle;
  struct File {
    std::string bytes;
    std::size_t synced_size = 0;
  };
  using Names = std::map<std::string, std::shared_ptr<File>>;
  /// A creation, a removal, or both at once.
  struct NameChange {
    std::string removed;
    std::string added;
    std::shared_ptr<File> file;

    void apply_to(Names& names) const;
  };

  /// Counts an operation, and throws if it fails. Returns whether a write must be short.
  bool operate(const char* action, const std::string& path);
  void change(NameChange change);

  Names names_;
  Names durable_names_;
  std::vector<NameChange> unsynced_changes_;
  WriteFault fault_ = WriteFault::None;
  std::int64_t operations_left_ = 0;
  std::int64_t bytes_read_ = 0;
};

}  // namespace shardsim::sim
