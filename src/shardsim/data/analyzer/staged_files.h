#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "shardsim/data/analyzer/spool.h"
#include "shardsim/os/directory_lock.h"
#include "shardsim/os/interruption.h"

namespace shardsim::analysis {

/// Files that take their places together. They are written as hidden drafts, so until `commit` the
/// earlier files stay as they are, and dropping the object leaves nothing behind. Until then it
/// holds the folder's lock, so analyses and workers that share a folder take turns to write.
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

  /// A ".bin" means nothing without the files that describe it. Those are removed first and come
  /// back last, so a crash in between leaves some missing, but never old ones beside new.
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

/// Removes what it can of the temporary files that an analysis with this workspace's owner left
/// when it was killed.
void remove_leftovers(const Workspace& workspace);

}  // namespace shardsim::analysis
