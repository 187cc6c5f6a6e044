#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

namespace shardsim {

/// Where a piece of input was written. Lines count from 1; 0 means that there is none to name.
struct SourceLocation {
  std::string file;
  std::int64_t line = 0;
};

/// A mistake that the user can fix. `what()` reads "file:line: cause\n  remedy".
class InputError : public std::runtime_error {
 public:
  InputError(std::string cause, std::string remedy, SourceLocation location = {});

  [[nodiscard]] const std::string& cause() const { return cause_; }
  [[nodiscard]] const std::string& remedy() const { return remedy_; }
  [[nodiscard]] const SourceLocation& location() const { return location_; }

 private:
  std::string cause_;
  std::string remedy_;
  SourceLocation location_;
};

/// An illegal config. It names the offending key as a scenario spells it, such as
/// "tables[2].managed_collision.mch_size", so that a reader of files can add the line.
class ConfigError : public InputError {
 public:
  ConfigError(std::string key, std::string cause, std::string remedy);

  [[nodiscard]] const std::string& key() const { return key_; }

 private:
  std::string key_;
};

/// The machine lacks something that was asked for, such as MPI or room on a disk.
class EnvironmentError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// A broken invariant: a bug in the library or in a part substituted into it. It is thrown rather
/// than aborting so that the simulator can turn it into a finding.
class InvariantError : public std::logic_error {
 public:
  using std::logic_error::logic_error;
};

/// An invariant about sizes: an operand is too short, or a row lies outside its shard.
class ShapeError : public InvariantError {
 public:
  using InvariantError::InvariantError;
};

[[noreturn]] void fail_assertion(const char* condition, const char* file, int line);

/// Throws ShapeError, naming `what` and both sizes, unless they are equal.
void require_size(const char* what, std::int64_t actual, std::int64_t expected);

}  // namespace shardsim

/// Checked in every build.
#define SHARDSIM_ASSERT(condition) \
  ((condition) ? static_cast<void>(0) : ::shardsim::fail_assertion(#condition, __FILE__, __LINE__))
