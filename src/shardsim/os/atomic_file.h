#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "shardsim/os/interruption.h"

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
  void keep_mode() const;
  void name_draft();
  void drop_draft();
  void require_open();

  std::string path_;    ///< As it was given, for messages.
  std::string target_;  ///< With links resolved; empty for a pipe or a device.
  std::string draft_;   ///< Empty while the draft has no name.
  int descriptor_ = -1;
  std::optional<unsigned> kept_mode_;
  bool is_draft_put_off_ = false;
  std::optional<SignalHold> hold_;  ///< While the draft has a name.
};

}  // namespace shardsim
