#include "tools/cli/output_guard.h"

#include <fmt/core.h>
#include <fnmatch.h>

#include <algorithm>
#include <filesystem>
#include <sstream>
#include <vector>

#include "shardsim/checkpoint/manifest.h"
#include "shardsim/core/error.h"
#include "shardsim/core/text.h"
#include "shardsim/os/file_system.h"
#include "shardsim/readers/data_files.h"

namespace shardsim::cli {
namespace {

using Path = std::filesystem::path;

bool is_single_output(const NamedFile& file) {
  return file.role == FileRole::Output || file.role == FileRole::Log;
}

bool is_any_output(const NamedFile& file) {
  return is_single_output(file) || file.role == FileRole::OutputFolder ||
         file.role == FileRole::SavedCheckpoint;
}

[[noreturn]] void refuse_output(const NamedFile& output, const std::string& cause,
                                const std::string& remedy) {
  throw InputError(escape_controls(output.flag + " " + cause), remedy,
                   {escape_controls(output.path)});
}

// It need not exist yet.
Path real_path_of(const Path& path) {
  std::error_code error;
  const Path real =
      std::filesystem::weakly_canonical(std::filesystem::absolute(path, error), error);
  return real.has_filename() ? real : real.parent_path();
}

// None if the folder cannot be listed.
std::vector<Path> entries_in(const Path& folder) {
  std::vector<Path> entries;
  std::error_code error;
  for (std::filesystem::directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error)) {
    entries.push_back(entry->path());
  }
  return entries;
}

std::vector<Path> files_changed_by(const NamedFile& output) {
  if (is_single_output(output)) return {output.path};
  std::vector<Path> files;
  for (const std::string& prefix : output.replaces) {
    const Path start = Path(output.path) / prefix;
    for (const Path& entry : entries_in(start.parent_path())) {
      if (entry.filename().string().starts_with(start.filename().string())) files.push_back(entry);
    }
  }
  return files;
}

// For a file, its own folder and that of each link on the way, which may end in no file yet.
std::vector<Path> folders_changed_by(const NamedFile& output) {
  constexpr std::size_t kMostLinks = 40;
  std::vector<Path> folders;
  if (!is_single_output(output)) {
    folders.push_back(real_path_of(output.path));
    for (const std::string& prefix : output.replaces) {
      folders.push_back(real_path_of((Path(output.path) / prefix).parent_path()));
    }
    return folders;
  }
  std::error_code no_link;
  for (Path path = std::filesystem::absolute(output.path, no_link);
       !no_link && folders.size() < kMostLinks;) {
    folders.push_back(real_path_of(path.parent_path()));
    path = folders.back() / std::filesystem::read_symlink(path, no_link);
  }
  return folders;
}

// Of ours or of torch.distributed.checkpoint. Shards tell, so that a damaged one counts too.
bool holds_checkpoint(const Path& folder) {
  return std::ranges::any_of(entries_in(folder), [](const Path& entry) {
    std::error_code absent;
    return io::generation_of(entry.filename()).has_value() || entry.extension() == ".distcp" ||
           (entry.filename() == ".metadata" && std::filesystem::is_regular_file(entry, absent));
  });
}

// Split as a shell would, but without expanding anything.
std::vector<std::string> words_of_command(const std::string& command) {
  std::vector<std::string> words(1);
  char quote = 0;
  for (std::size_t i = 0; i < command.size(); ++i) {
    const char letter = command[i];
    if (letter == '\\' && quote != '\'' && i + 1 < command.size()) {
      words.back() += command[++i];
    } else if (quote == 0 ? letter == '\'' || letter == '"' : letter == quote) {
      quote = quote == 0 ? letter : '\0';
    } else if (quote == 0 && std::string_view(" \t\n;&|<>()=:").find(letter) != std::string::npos) {
      words.emplace_back();
    } else {
      words.back() += letter;
    }
  }
  std::erase(words, "");
  return words;
}

std::vector<Path> search_path_in(const char* variable) {
  std::vector<Path> folders = {"."};
  std::istringstream list(environment_value(variable));
  for (std::string folder; std::getline(list, folder, ':');) folders.emplace_back(folder);
  return folders;
}

// Each word may name a file, a program or a Python module.
std::vector<Path> files_run_by(const std::string& command) {
  std::vector<Path> files;
  for (std::string& word : words_of_command(command)) {
    for (const Path& folder : search_path_in("PATH")) files.push_back(folder / word);
    std::ranges::replace(word, '.', '/');
    for (const Path& folder : search_path_in("PYTHONPATH")) {
      for (const char* ending : {".py", "/__init__.py", "/__main__.py"}) {
        files.push_back(folder / (word + ending));
      }
    }
  }
  return files;
}

void require_inputs_intact(const NamedFile& output, const std::vector<Path>& inputs) {
  for (const Path& changed : files_changed_by(output)) {
    for (const Path& input : inputs) {
      std::error_code absent;
      if (!std::filesystem::equivalent(changed, input, absent)) continue;
      refuse_output(output,
                    fmt::format("would {} an input of this run, {}",
                                output.role == FileRole::Log ? "append to" : "overwrite",
                                input.lexically_normal().string()),
                    is_single_output(output) ? "Name another file." : "Name another folder.");
    }
  }
}

std::vector<Path> data_files_at(const std::string& path) {
  if (path == sim::kStandardInput) return {"/dev/stdin"};
  std::vector<Path> files = {path};
  try {
    for (const sim::DataFile& file : sim::list_data_files({path})) {
      files.emplace_back(file.path);
      files.insert(files.end(), file.companions.begin(), file.companions.end());
    }
  } catch (const InputError&) {
    // A command that reads the data reports this, and one such as `plan` must work without any.
    return files;
  }
  return files;
}

// Whether a folder or a glob takes in this real path, which need not exist yet.
bool would_be_listed(const Path& file, const std::string& data) {
  std::error_code absent;
  Path folder = std::filesystem::absolute(data, absent);
  Path pattern;
  for (; folder.has_relative_path() && !std::filesystem::exists(folder, absent);
       folder = folder.parent_path()) {
    pattern = pattern.empty() ? folder.filename() : folder.filename() / pattern;
  }
  const Path within = file.lexically_relative(real_path_of(folder));
  if (!std::filesystem::is_directory(folder, absent) || within.empty() || *within.begin() == "..") {
    return false;
  }
  return pattern.empty() || ::fnmatch(pattern.c_str(), within.c_str(),
                                      FNM_PATHNAME | FNM_PERIOD | FNM_LEADING_DIR) == 0;
}

void require_apart_from_data(const NamedFile& output, const std::string& data) {
  require_inputs_intact(output, data_files_at(data));
  if (data == sim::kStandardInput) return;
  const Path name = is_single_output(output) ? Path(output.path).filename() : "any";
  for (const Path& folder : folders_changed_by(output)) {
    if (!would_be_listed(folder / name, data)) continue;
    refuse_output(output,
                  "would write among the data, " + data + ", and the next run would read it",
                  "Write it elsewhere.");
  }
}

void require_apart(const NamedFile& output, const NamedFile& other) {
  if (other.role == FileRole::Input) require_inputs_intact(output, {Path(other.path)});
  if (other.role == FileRole::Data) require_apart_from_data(output, other.path);
  if (other.role == FileRole::Program) require_inputs_intact(output, files_run_by(other.path));
  // A save may take the place of the checkpoint that was loaded.
  if (other.role == FileRole::LoadedCheckpoint && output.role != FileRole::SavedCheckpoint) {
    require_inputs_intact(output, entries_in(other.path));
  }
  // A device such as /dev/null may take any number of outputs.
  std::error_code absent;
  if (is_single_output(output) && is_any_output(other) &&
      !std::filesystem::is_other(output.path, absent) && !real_path_of(output.path).empty() &&
      real_path_of(output.path) == real_path_of(other.path)) {
    refuse_output(output, "and " + other.flag + " name the same file", "Give each its own.");
  }
}

void require_outside_checkpoints(const NamedFile& output, const Arguments& arguments) {
  for (const Path& folder : folders_changed_by(output)) {
    const auto is_saved_there = [&](const NamedFile& file) {
      return file.role == FileRole::SavedCheckpoint && real_path_of(file.path) == folder;
    };
    if (!holds_checkpoint(folder) && std::ranges::none_of(arguments.files, is_saved_there))
      continue;
    refuse_output(output, "would write into the folder of a checkpoint, " + folder.string(),
                  "Keep each checkpoint in a folder of its own, and write this elsewhere.");
  }
  // Other outputs are replaced by name, which leaves a file's other names as they were.
  std::error_code absent;
  if (output.role == FileRole::Log && std::filesystem::is_regular_file(output.path, absent) &&
      std::filesystem::hard_link_count(output.path, absent) > 1) {
    refuse_output(output, "would append to a file that has other hard links", "Name another file.");
  }
}

}  // namespace

void require_safe_outputs(const Arguments& arguments) {
  for (const NamedFile& output : arguments.files) {
    if (!is_any_output(output)) continue;
    for (const NamedFile& other : arguments.files) {
      if (&other != &output) require_apart(output, other);
    }
    if (output.role != FileRole::SavedCheckpoint) require_outside_checkpoints(output, arguments);
  }
}

void protect_data(const Arguments& arguments, const std::vector<std::string>& paths) {
  for (const NamedFile& output : arguments.files) {
    if (!is_any_output(output)) continue;
    for (const std::string& path : paths) require_apart_from_data(output, path);
  }
}

}  // namespace shardsim::cli
