#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "shardsim/os/file_system.h"

namespace shardsim {

struct Scalar {
  std::string tag;
  double value = 0;  ///< Stored in fp32.
};

/// A TensorBoard event file. Each call writes whole records at once, without buffering, so that
/// TensorBoard can follow it. A `wall_time` is in seconds since the Unix epoch.
class EventFile {
 public:
  /// Makes the directory if need be, and in it a file that sorts after those of earlier times.
  EventFile(FileSystem& files, const std::string& directory, double wall_time);

  /// Tells TensorBoard to hide whatever the directory's earlier files have from `step` on.
  void start_session(std::int64_t step, double wall_time);
  void add(std::span<const Scalar> scalars, std::int64_t step, double wall_time);

 private:
  std::unique_ptr<FileWriter> file_;
};

}  // namespace shardsim
