#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "shardsim/core/error.h"

// A scenario's values before they have a meaning, so that TOML, JSON and overrides are read alike.
namespace shardsim::sim {

struct Node {
  /// `Unsigned` is an integer from 2^63 up, which only JSON can write.
  enum class Kind : std::uint8_t { Table, List, Boolean, Integer, Unsigned, Real, String, Date };

  Kind kind = Kind::Table;
  std::string key;           ///< In a table.
  std::int64_t integer = 0;  ///< Also a boolean, or the pattern of an unsigned.
  double real = 0;
  std::string text;
  std::vector<Node> children;
  std::shared_ptr<const std::string> source;  ///< A file's name, or an override.
  std::int64_t line = 0;                      ///< 0 in an override.

  [[nodiscard]] SourceLocation location() const;
  [[nodiscard]] const Node* find(std::string_view child_key) const;
};

inline constexpr std::size_t kMaxNesting = 32;

/// A string literal, with its quotes.
[[nodiscard]] std::string toml_string(std::string_view text);

[[nodiscard]] Node read_toml(std::string_view text, const std::string& source);
[[nodiscard]] Node read_json(std::string_view text, const std::string& source);

/// Applies one KEY=VALUE, as format.h describes it.
void apply_override(Node& document, const std::string& assignment);

/// Tables at the top get headers, and those below are written inline.
[[nodiscard]] std::string write_toml(const Node& document);
/// A value as TOML writes it on one line.
[[nodiscard]] std::string write_toml_value(const Node& value);

}  // namespace shardsim::sim
