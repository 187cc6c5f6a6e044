#include "shardsim/data/analyzer/staged_files.h"

#include <exception>
#include <set>
#include <utility>

namespace shardsim::analysis {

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
  refuse_if_interrupted();
  FileSystem& files = *workspace_.files;
  std::set<std::string> folders;
  for (Draft& draft : drafts_) {
    draft.writer.reset();
    const std::string path = workspace_.path_of(draft.name);
    folders.insert(path.substr(0, path.rfind('/')));
  }
  for (const std::string& folder : folders) files.make_directory(folder);
  const auto change_each = [&](bool is_data, const auto& change) {
    for (const Draft& draft : drafts_) {
      if (draft.name.ends_with(".bin") != is_data) continue;
      change(draft_path(draft.name), workspace_.path_of(draft.name));
    }
    for (const std::string& folder : folders) files.sync_directory(folder);
  };
  change_each(false, [&](const std::string& /*draft*/, const std::string& path) {
    if (files.open(path)) files.remove(path);
  });
  for (const bool is_data : {true, false}) {
    change_each(is_data, [&](const std::string& draft, const std::string& path) {
      files.rename(draft, path);
    });
  }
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

}  // namespace shardsim::analysis
