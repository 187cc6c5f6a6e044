#pragma once

#include <cstdint>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace shardsim::sim::targets {

/// A value in a target's answer, which knows its place there. Reading it as what it is not throws
/// ProtocolError.
class Field {
 public:
  /// Reads the answer to a request of the given type. Bare NaN and Infinity are legal.
  Field(std::string_view line, std::string_view request);

  /// False for a key that is left out, and for null.
  [[nodiscard]] bool is_given() const;
  [[nodiscard]] bool is_list() const;
  [[nodiscard]] Field operator[](const std::string& key) const;
  [[nodiscard]] std::vector<std::string> keys() const;
  [[nodiscard]] std::vector<Field> items() const;
  /// Requires this many, one for each `each`.
  [[nodiscard]] std::vector<Field> items(std::int64_t count, std::string_view each) const;
  [[nodiscard]] std::vector<Field> items_if_given() const;

  [[nodiscard]] std::string text() const;
  /// The place of the text among `names`.
  [[nodiscard]] std::size_t choice(std::span<const std::string_view> names) const;
  [[nodiscard]] bool is_true() const;
  [[nodiscard]] std::int64_t integer(std::int64_t least = INT64_MIN,
                                     std::int64_t most = INT64_MAX) const;
  [[nodiscard]] std::vector<std::int64_t> integers() const;
  /// Appends a list of numbers, or a single one, and returns how many there were.
  std::int64_t append_floats(std::vector<float>& values) const;

  /// `problem` follows the field's place.
  [[noreturn]] void refuse(const std::string& problem) const;

 private:
  [[nodiscard]] Field child(const nlohmann::json* value, const std::string& step) const;
  void require(bool holds, std::string_view kind) const;

  std::shared_ptr<const nlohmann::json> document_;
  const nlohmann::json* value_ = nullptr;
  std::string_view request_;
  std::string path_;
};

}  // namespace shardsim::sim::targets
