#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace shardsim {

class FileWriter {
 public:
  virtual ~FileWriter() = default;

  /// Appends the start of `bytes`, at least one of them, and returns how many.
  [[nodiscard]] virtual std::int64_t write_some(std::string_view bytes) = 0;
  /// Makes the contents survive a crash. The file's name needs `sync_directory` as well.
  virtual void sync() = 0;

  void write(std::string_view bytes) {
    while (!bytes.empty()) bytes.remove_prefix(write_some(bytes));
  }
};

class FileReader {
 public:
  virtual ~FileReader() = default;

  [[nodiscard]] virtual std::int64_t size() const = 0;
  /// Fills `bytes` from `offset` on. False if the file ends first.
  [[nodiscard]] virtual bool read(std::int64_t offset, std::span<char> bytes) = 0;
};

enum class LockMode : std::uint8_t { Shared, Exclusive };

/// Held until it is destroyed, or the process ends in any way. This class itself holds nothing.
class DirectoryLock {
 public:
  virtual ~DirectoryLock() = default;
};

/// Files, with POSIX's promises about crashes: only what was synced is sure to survive one. A path
/// that cannot be used is an InputError; a full or failing disk is an EnvironmentError.
class FileSystem {
 public:
  virtual ~FileSystem() = default;

  /// Null unless there is a regular file at `path`.
  [[nodiscard]] virtual std::unique_ptr<FileReader> open(const std::string& path) = 0;
  /// The names in a directory, sorted.
  [[nodiscard]] virtual std::vector<std::string> list(const std::string& directory) = 0;

  /// Makes whichever of the directory and its parents are missing, durably.
  virtual void make_directory(const std::string& directory) = 0;
  /// Fails if the name is taken.
  [[nodiscard]] virtual std::unique_ptr<FileWriter> create(const std::string& path) = 0;
  /// Replaces any file at `to`, in one step.
  virtual void rename(const std::string& from, const std::string& to) = 0;
  virtual void remove(const std::string& path) = 0;
  /// Makes the names created, renamed and removed so far survive a crash.
  virtual void sync_directory(const std::string& directory) = 0;

  /// Null if another holder is in the way; `lock_directories` waits. It changes no file, and a
  /// directory that is missing is left for the next call to report.
  [[nodiscard]] virtual std::unique_ptr<DirectoryLock> try_lock(const std::string& directory,
                                                                LockMode mode) = 0;
};

/// The machine's own. Any thread may use it.
[[nodiscard]] FileSystem& local_file_system();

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

/// The folder that results go to, which also takes whatever does not stay in memory.
struct Workspace {
  FileSystem* files = &local_file_system();
  std::string directory;
  /// Part of the names of temporary files. Processes that share the folder need different ones.
  std::string owner = "0";
  /// How many values are sent or written at a time. Every buffer is a small multiple of it.
  std::int64_t batch_size = std::int64_t{1} << 16;

  [[nodiscard]] std::string path_of(const std::string& name) const {
    return directory.ends_with('/') ? directory + name : directory + "/" + name;
  }
};

/// The value of an environment variable, or `fallback` if it is unset or empty.
[[nodiscard]] std::string environment_value(const char* name, const std::string& fallback = "");

/// $TMPDIR, or /tmp if that is not set.
[[nodiscard]] std::string temporary_folder();

}  // namespace shardsim
