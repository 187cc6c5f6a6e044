#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "shardsim/os/file_system.h"
#include "shardsim/os/interruption.h"

// Output that appears whole or not at all: one file, or several in a folder.
namespace shardsim {

/// A file that appears whole or not at all. Until `commit`, whatever is at the path stays as it is,
/// and dropping the object leaves nothing behind. A link is followed, a replaced file keeps its
/// permissions, and a pipe or a device is written directly.
///
/// A path that cannot be written is an InputError; a full or failing disk is an EnvironmentError.
class AtomicFile {
 public:
  explicit AtomicFile(std::string path);
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;
  ~AtomicFile();

  /// Appends, without buffering.
  void write(std::string_view bytes);
  /// Syncs the contents to the disk, then renames them into place. Call it once.
  void commit();

 private:
  bool open_nameless_draft();
  void open_named_draft();
  void name_draft();
  void drop_draft();
  void require_open();

  std::string path_;    ///< As it was given, for messages.
  std::string target_;  ///< With links resolved; empty for a pipe or a device.
  std::string draft_;   ///< Empty while the draft has no name.
  int descriptor_ = -1;
  std::optional<unsigned> kept_mode_;  ///< The replaced file's, until the draft has been given it.
  bool is_draft_put_off_ = false;
  std::optional<SignalHold> hold_;  ///< While the draft has a name.
};

struct FinishedFile {
  std::string draft_path;
  std::string path;
  bool is_index = false;  ///< Whether it describes the others, which are unusable without it.
};

/// Renames synced drafts into place, making their folders if need be. Earlier indexes are removed
/// first and the new ones come last, so a crash may leave an index missing, but never an old one
/// beside new data.
void publish_files(FileSystem& files, const std::vector<FinishedFile>& finished);

/// Files that take their places together. They are written as hidden drafts, so until `commit` the
/// earlier files stay as they are, and dropping the object leaves nothing behind. Until then it
/// holds the folder's lock, so processes that share a folder take turns to write.
class StagedFiles {
 public:
  /// Waits for the lock, and removes the drafts that a killed run left in the same `role`.
  explicit StagedFiles(Workspace workspace, const std::string& role = "result");
  StagedFiles(const StagedFiles&) = delete;
  StagedFiles& operator=(const StagedFiles&) = delete;
  ~StagedFiles();

  [[nodiscard]] const Workspace& workspace() const { return workspace_; }

  /// `name` is relative to the workspace, and no two may end in the same file name. Sync the writer
  /// before the draft is read or committed.
  [[nodiscard]] FileWriter& create(const std::string& name);
  /// Where `name` can be read before the commit.
  [[nodiscard]] std::string draft_path(const std::string& name) const;

  /// Publishes the drafts. Every file but a ".bin" counts as an index.
  void commit();

 private:
  struct Draft {
    std::string name;
    std::unique_ptr<FileWriter> writer;
  };

  std::optional<SignalHold> hold_;  ///< From the first draft on.
  Workspace workspace_;
  DirectoryLocks locks_;
  std::string draft_prefix_;
  std::vector<Draft> drafts_;
};

/// Removes what it can of the temporary files that this workspace's owner left when
/// it was killed.
void remove_leftovers(const Workspace& workspace);

}  // namespace shardsim
