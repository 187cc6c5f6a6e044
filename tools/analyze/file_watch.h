#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "shardsim/comm/communicator.h"
#include "shardsim/os/file_system.h"

namespace shardsim::sim {

/// One use of a name by a rank.
struct FileAccess {
  Rank rank = 0;
  std::string verb;  ///< "opens", "lists", "creates", "replaces" or "removes".
  std::string path;
  std::int64_t barriers_entered = 0;  ///< By the rank, before it.
  std::int64_t barriers_passed = 0;
  /// Of a file that is opened: its size, and how much the rank had written to it.
  std::int64_t size = 0;
  std::int64_t written = 0;
};

/// Stands between one rank and its files and world, and logs which names it uses between which
/// barriers. It changes nothing.
class FileWatch final : public FileSystem, public Communicator {
 public:
  FileWatch(FileSystem& files, Communicator& world, std::vector<FileAccess>& log)
      : files_(files), world_(world), log_(log) {}

  std::unique_ptr<FileReader> open(const std::string& path) override;
  std::vector<std::string> list(const std::string& directory) override;
  void make_directory(const std::string& directory) override { files_.make_directory(directory); }
  std::unique_ptr<FileWriter> create(const std::string& path) override;
  void rename(const std::string& from, const std::string& to) override;
  void remove(const std::string& path) override;
  void sync_directory(const std::string& directory) override { files_.sync_directory(directory); }
  std::unique_ptr<DirectoryLock> try_lock(const std::string& directory, LockMode mode) override {
    return files_.try_lock(directory, mode);
  }

  [[nodiscard]] Rank rank() const override { return world_.rank(); }
  [[nodiscard]] std::int32_t size() const override { return world_.size(); }
  void enqueue(Stream& stream, Collective collective) override;
  std::unique_ptr<Communicator> subgroup(const std::vector<Rank>& members,
                                         const std::string& name) override {
    return world_.subgroup(members, name);
  }

 private:
  FileAccess& note(const char* verb, const std::string& path);

  FileSystem& files_;
  Communicator& world_;
  std::vector<FileAccess>& log_;
  std::int64_t entered_ = 0;
  std::shared_ptr<std::int64_t> passed_ = std::make_shared<std::int64_t>();
  std::map<std::string, std::shared_ptr<std::int64_t>> written_;
};

}  // namespace shardsim::sim
