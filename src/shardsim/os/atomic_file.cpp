#include "shardsim/os/atomic_file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <set>
#include <system_error>
#include <utility>

#include "shardsim/core/error.h"
#include "shardsim/os/descriptor.h"

namespace shardsim {
namespace {

constexpr mode_t kNewFileMode = 0666;  // Narrowed by the umask.

[[noreturn]] void fail_to_write(const std::string& path, int code) {
  const std::string cause = "cannot be written: " + std::generic_category().message(code);
  switch (code) {
    case ENOENT:
    case ENOTDIR:
      throw InputError(cause, "Create its folder, or choose another path.", {path});
    case EACCES:
    case EISDIR:
    case ELOOP:
    case ENAMETOOLONG:
    case EPERM:
    case EROFS:
      throw InputError(cause, "Name a file in a folder that you can write to.", {path});
    default:
      throw EnvironmentError(path + ": " + cause +
                             "\n  Make room there, or name a file elsewhere.");
  }
}

std::string without_links(const std::string& path) {
  const std::unique_ptr<char, decltype(&std::free)> real(::realpath(path.c_str(), nullptr),
                                                         &std::free);
  return real ? real.get() : path;
}

std::string folder_of(const std::string& path) {
  const std::size_t slash = path.rfind('/');
  return slash == std::string::npos ? "./" : path.substr(0, slash + 1);
}

std::string descriptor_path(int descriptor) {
  return "/proc/self/fd/" + std::to_string(descriptor);
}

// Calls `create` with new names beside `target` until one is free. Returns that name, or an empty
// one with errno set.
template <typename Create>
std::string claim_draft_name(const std::string& target, Create create) {
  const std::string stem = folder_of(target) + ".shardsim-" + std::to_string(::getpid()) + "-";
  for (int attempt = 0;; ++attempt) {
    std::string name = stem + std::to_string(attempt);
    if (create(name.c_str())) return name;
    if (errno != EEXIST) return {};
  }
}

// Makes a rename last through a power cut. Some file systems cannot, and the file is in place.
void sync_folder(const std::string& folder) {
  const Descriptor opened(::open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (opened.get() >= 0) ::fsync(opened.get());
}

}  // namespace

AtomicFile::AtomicFile(std::string path) : path_(std::move(path)) {
  struct stat existing {};
  const bool exists = ::stat(path_.c_str(), &existing) == 0;
  if (!exists && (errno != ENOENT || path_.empty())) fail_to_write(path_, errno);
  // Replacing the file that a stream is redirected to would lose the rest of what it holds.
  for (const int stream : {STDOUT_FILENO, STDERR_FILENO}) {
    struct stat open {};
    if (!exists || ::fstat(stream, &open) != 0 || !S_ISREG(open.st_mode)) continue;
    if (open.st_dev != existing.st_dev || open.st_ino != existing.st_ino) continue;
    descriptor_ = ::fcntl(stream, F_DUPFD_CLOEXEC, 0);
    if (descriptor_ < 0) fail_to_write(path_, errno);
    return;
  }
  if (exists && (!S_ISREG(existing.st_mode) || path_.starts_with("/dev/fd/"))) {
    descriptor_ = ::open(path_.c_str(), O_WRONLY | O_APPEND | O_CLOEXEC);
    if (descriptor_ < 0) fail_to_write(path_, errno);
    return;
  }
  target_ = without_links(path_);
  if (exists) kept_mode_ = existing.st_mode & ACCESSPERMS;
  if (open_nameless_draft()) return;
  // Some file systems, such as NFS, have no nameless files. A named draft holds signals back, so
  // this one only tests the path, and the real one is made when there is something to write.
  open_named_draft();
  drop_draft();
  is_draft_put_off_ = true;
}

AtomicFile::~AtomicFile() { drop_draft(); }

// A draft without a name vanishes even if the process is killed. Naming it later takes /proc.
bool AtomicFile::open_nameless_draft() {
  descriptor_ = ::open(folder_of(target_).c_str(), O_TMPFILE | O_WRONLY | O_CLOEXEC, kNewFileMode);
  if (descriptor_ >= 0 && ::access(descriptor_path(descriptor_).c_str(), F_OK) != 0) drop_draft();
  return descriptor_ >= 0;
}

void AtomicFile::open_named_draft() {
  hold_.emplace();
  draft_ = claim_draft_name(target_, [&](const char* name) {
    descriptor_ = ::open(name, O_CREAT | O_EXCL | O_WRONLY | O_CLOEXEC, kNewFileMode);
    return descriptor_ >= 0;
  });
  if (draft_.empty()) fail_to_write(path_, errno);
}

void AtomicFile::drop_draft() {
  if (descriptor_ >= 0) ::close(std::exchange(descriptor_, -1));
  if (!draft_.empty()) ::unlink(std::exchange(draft_, {}).c_str());
  hold_.reset();
}

void AtomicFile::require_open() {
  if (std::exchange(is_draft_put_off_, false)) open_named_draft();
  SHARDSIM_ASSERT(descriptor_ >= 0);
  if (kept_mode_) ::fchmod(descriptor_, *std::exchange(kept_mode_, std::nullopt));
}

void AtomicFile::name_draft() {
  hold_.emplace();
  const std::string source = descriptor_path(descriptor_);
  draft_ = claim_draft_name(target_, [&](const char* name) {
    return ::linkat(AT_FDCWD, source.c_str(), AT_FDCWD, name, AT_SYMLINK_FOLLOW) == 0;
  });
  if (draft_.empty()) fail_to_write(path_, errno);
}

void AtomicFile::write(std::string_view bytes) {
  require_open();
  if (hold_) refuse_if_interrupted();
  if (!write_all(descriptor_, bytes)) fail_to_write(path_, errno);
}

void AtomicFile::commit() {
  require_open();
  if (!target_.empty()) {
    if (::fsync(descriptor_) != 0) fail_to_write(path_, errno);
    if (draft_.empty()) name_draft();
  }
  if (::close(std::exchange(descriptor_, -1)) != 0) fail_to_write(path_, errno);
  if (target_.empty()) return;
  if (std::rename(draft_.c_str(), target_.c_str()) != 0) fail_to_write(path_, errno);
  draft_.clear();
  hold_.reset();
  sync_folder(folder_of(target_));
}

void publish_files(FileSystem& files, const std::vector<FinishedFile>& finished) {
  refuse_if_interrupted();
  std::set<std::string> folders;
  for (const FinishedFile& file : finished)
    folders.insert(file.path.substr(0, file.path.rfind('/')));
  for (const std::string& folder : folders) files.make_directory(folder);
  const auto sync_folders = [&] {
    for (const std::string& folder : folders) files.sync_directory(folder);
  };
  for (const FinishedFile& file : finished) {
    if (file.is_index && files.open(file.path)) files.remove(file.path);
  }
  sync_folders();
  for (const bool is_index : {false, true}) {
    for (const FinishedFile& file : finished) {
      if (file.is_index == is_index) files.rename(file.draft_path, file.path);
    }
    sync_folders();
  }
}

StagedFiles::StagedFiles(Workspace workspace, const std::string& role)
    : workspace_(std::move(workspace)), draft_prefix_(".draft-" + role + "-") {
  FileSystem& files = *workspace_.files;
  locks_ = lock_directories(files, {.written = workspace_.directory});
  for (const std::string& name : files.list(workspace_.directory)) {
    if (name.starts_with(draft_prefix_)) files.remove(workspace_.path_of(name));
  }
  draft_prefix_ += workspace_.owner + "-";
}

StagedFiles::~StagedFiles() {
  for (const Draft& draft : drafts_) {
    try {
      const std::string path = draft_path(draft.name);
      if (workspace_.files->open(path)) workspace_.files->remove(path);
    } catch (const std::exception&) {
      continue;  // The next run removes it.
    }
  }
}

FileWriter& StagedFiles::create(const std::string& name) {
  if (!hold_) hold_.emplace();
  drafts_.push_back({name, workspace_.files->create(draft_path(name))});
  return *drafts_.back().writer;
}

std::string StagedFiles::draft_path(const std::string& name) const {
  return workspace_.path_of(draft_prefix_ + name.substr(name.rfind('/') + 1));
}

void StagedFiles::commit() {
  std::vector<FinishedFile> finished;
  for (Draft& draft : drafts_) {
    draft.writer.reset();
    finished.push_back(
        {draft_path(draft.name), workspace_.path_of(draft.name), !draft.name.ends_with(".bin")});
  }
  publish_files(*workspace_.files, finished);
  drafts_.clear();
  locks_ = {};
  hold_.reset();
}

void remove_leftovers(const Workspace& workspace) {
  try {
    for (const std::string& name : workspace.files->list(workspace.directory)) {
      const bool is_temporary = name.starts_with(".draft-") || name.starts_with(".spool-");
      if (!is_temporary || name.find("-" + workspace.owner) == std::string::npos) continue;
      workspace.files->remove(workspace.path_of(name));
    }
  } catch (const std::runtime_error&) {
    return;  // There may be no folder yet.
  }
}

}  // namespace shardsim
