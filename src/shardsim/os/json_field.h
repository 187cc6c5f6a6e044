#pragma once

#include <cstdint>
#include <functional>
#include <nlohmann/json_fwd.hpp>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

// Reading JSON that cannot be trusted: stored files, and the answers of other programs.
namespace shardsim::io {

/// For a stored file. Throws FormatError, also for nesting that is deep enough to overflow the
/// stack of whatever walks the result.
[[nodiscard]] nlohmann::json parse_json_object(std::string_view text);
/// For what Python wrote, which may have a bare NaN or Infinity. The result is no object if the
/// text is malformed.
[[nodiscard]] nlohmann::json parse_python_json(std::string_view text);

/// A value that knows its place in a document, and throws if it is read as what it is not.
class JsonField {
 public:
  /// Must throw. It is given a sentence such as "ranks[0].rows must be a list".
  using ErrorThrower = void (*)(std::string_view source, const std::string& problem);

  /// The document and `source` must outlive every field. Without `throw_error`, the error is a
  /// FormatError in the short words of a damaged file, which nobody repairs by hand.
  explicit JsonField(const nlohmann::json& document, ErrorThrower throw_error = nullptr,
                     std::string_view source = {})
      : value_(&document), throw_error_(throw_error), source_(source) {}

  /// False for a key that is left out, and for null.
  [[nodiscard]] bool is_given() const;
  [[nodiscard]] bool is_list() const;
  [[nodiscard]] JsonField operator[](const std::string& key) const;
  /// Requires an object.
  [[nodiscard]] std::vector<std::pair<std::string, JsonField>> members() const;
  [[nodiscard]] std::vector<JsonField> items() const;
  /// Requires this many, one for each `each`.
  [[nodiscard]] std::vector<JsonField> items(std::int64_t count, std::string_view each) const;
  [[nodiscard]] std::vector<JsonField> items_if_given() const;
  /// The result of `read` for each of the items.
  template <typename Read>
  [[nodiscard]] auto list_of(Read read) const {
    std::vector<std::invoke_result_t<Read, const JsonField&>> values;
    for (const JsonField& item : items()) values.push_back(std::invoke(read, item));
    return values;
  }

  [[nodiscard]] std::string text() const;
  /// The place of the text among `names`.
  [[nodiscard]] std::size_t choice(std::span<const std::string_view> names) const;
  [[nodiscard]] bool is_true() const;
  [[nodiscard]] std::int64_t integer(std::int64_t least = INT64_MIN,
                                     std::int64_t most = INT64_MAX) const;
  [[nodiscard]] std::vector<std::int64_t> integers() const;
  [[nodiscard]] std::uint64_t unsigned_integer() const;
  /// Not negative, and by default small enough that a few can be added without overflow.
  [[nodiscard]] std::int64_t count(std::int64_t most = std::int64_t{1} << 61U) const;
  /// Each up to INT64_MAX.
  [[nodiscard]] std::vector<std::int64_t> counts() const;
  /// Appends a list of numbers, or a single one, and returns how many there were.
  std::int64_t append_floats(std::vector<float>& values) const;

  /// `problem` follows the field's place.
  [[noreturn]] void refuse(const std::string& problem) const;

 private:
  [[nodiscard]] JsonField child(const nlohmann::json* value, const std::string& step) const;
  /// `if_keyless` is the FormatError's cause for a value that was not asked for by its key.
  void require(bool holds, std::string_view kind, const char* if_keyless = nullptr) const;

  const nlohmann::json* value_;
  ErrorThrower throw_error_;
  std::string_view source_;
  std::string path_;
  std::string key_;
};

}  // namespace shardsim::io
