#include "shardsim/runtime/memory_file_system.h"

#include <fmt/core.h>

#include <utility>

#include "shardsim/core/error.h"
#include "shardsim/core/index.h"
#include "shardsim/core/random.h"

namespace shardsim::sim {
namespace {

bool is_in_directory(const std::string& path, const std::string& directory) {
  return path.starts_with(directory) && path.rfind('/') == directory.size();
}

}  // namespace

class MemoryFileSystem::Handle final : public FileReader, public FileWriter {
 public:
  Handle(MemoryFileSystem& files, std::string path)
      : files_(&files), path_(std::move(path)), file_(files.names_.at(path_)) {}

  std::int64_t write_some(std::string_view bytes) override {
    if (files_->operate("write", path_)) bytes.remove_suffix(bytes.size() / 2);
    file_->bytes += bytes;
    return count_of(bytes);
  }

  void sync() override {
    files_->operate("sync", path_);
    file_->synced_size = file_->bytes.size();
  }

  [[nodiscard]] std::int64_t size() const override { return count_of(file_->bytes); }

  bool read(std::int64_t offset, std::span<char> bytes) override {
    if (offset < 0 || offset > size() - count_of(bytes)) return false;
    files_->bytes_read_ += count_of(bytes);
    file_->bytes.copy(bytes.data(), bytes.size(), offset);
    return true;
  }

 private:
  MemoryFileSystem* files_;
  std::string path_;
  std::shared_ptr<File> file_;
};

void MemoryFileSystem::NameChange::apply_to(Names& names) const {
  names.erase(removed);
  if (file) names[added] = file;
}

void MemoryFileSystem::arm(WriteFault fault, std::int64_t operation) {
  fault_ = fault;
  operations_left_ = operation;
}

void MemoryFileSystem::restart(std::uint64_t seed) {
  std::int64_t draw = 0;
  for (const NameChange& change : std::exchange(unsynced_changes_, {})) {
    if (Random(seed).at(draw++).below(2) == 0) change.apply_to(durable_names_);
  }
  names_ = durable_names_;
  for (const auto& name : names_) {
    File& file = *name.second;
    const auto unsynced = static_cast<std::int64_t>(file.bytes.size() - file.synced_size);
    if (unsynced > 0) file.bytes.resize(file.synced_size + Random(seed).at(draw++).below(unsynced));
    file.synced_size = file.bytes.size();
  }
  arm(WriteFault::None, 0);
}

std::unique_ptr<FileReader> MemoryFileSystem::open(const std::string& path) {
  return names_.contains(path) ? std::make_unique<Handle>(*this, path) : nullptr;
}

std::vector<std::string> MemoryFileSystem::list(const std::string& directory) {
  std::vector<std::string> listed;
  for (const auto& name : names_) {
    if (!is_in_directory(name.first, directory)) continue;
    listed.push_back(name.first.substr(directory.size() + 1));
  }
  return listed;
}

void MemoryFileSystem::make_directory(const std::string& directory) {
  operate("make the directory", directory);
}

std::unique_ptr<FileWriter> MemoryFileSystem::create(const std::string& path) {
  operate("create", path);
  if (names_.contains(path)) throw InputError(fmt::format("{:?} exists", path), "Remove it.");
  change({.added = path, .file = std::make_shared<File>()});
  return std::make_unique<Handle>(*this, path);
}

void MemoryFileSystem::rename(const std::string& from, const std::string& to) {
  operate("replace", to);
  change({from, to, names_.at(from)});
}

void MemoryFileSystem::remove(const std::string& path) {
  operate("remove", path);
  change({.removed = path});
}

void MemoryFileSystem::sync_directory(const std::string& directory) {
  operate("sync", directory);
  for (NameChange& change : std::exchange(unsynced_changes_, {})) {
    if (is_in_directory(change.file ? change.added : change.removed, directory)) {
      change.apply_to(durable_names_);
    } else {
      unsynced_changes_.push_back(std::move(change));
    }
  }
}

bool MemoryFileSystem::operate(const char* action, const std::string& path) {
  if (fault_ == WriteFault::None) return false;
  const bool strikes = operations_left_-- == 0;
  if (fault_ == WriteFault::ShortWrite) return strikes;
  if (strikes || (fault_ == WriteFault::Crash && fault_has_struck())) {
    throw EnvironmentError(
        fmt::format("cannot {} {:?}: {}", action, path,
                    fault_ == WriteFault::Crash ? "simulated crash" : "simulated disk failure"));
  }
  return false;
}

void MemoryFileSystem::change(NameChange change) {
  change.apply_to(names_);
  unsynced_changes_.push_back(std::move(change));
}

}  // namespace shardsim::sim
