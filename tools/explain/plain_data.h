#pragma once

#include <cstdint>
#include <deque>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "shardsim/os/format_error.h"

// A pickle or a JSON document as numbers, text, lists and dicts. Nothing in it is ever run.
namespace shardsim::explain {

/// A pickle that would import or call something.
class NamesCode : public io::FormatError {
 public:
  using io::FormatError::FormatError;
};

struct Value {
  /// A float is `None`, since none in a dump is needed, and a boolean is an `Integer`.
  enum class Kind : std::uint8_t { None, Integer, Text, List, Dict };

  Kind kind = Kind::None;
  std::int64_t number = 0;  ///< Of any other kind than Integer, its place in the document.
};

/// Every member throws FormatError for a value of another kind than it reads.
class PlainData {
 public:
  static constexpr std::size_t kMostBytes = std::size_t{256} << 20U;
  static constexpr std::size_t kMostDepth = 16;

  /// `bytes` must outlive it.
  PlainData(std::string_view bytes, bool is_pickle);

  [[nodiscard]] Value root() const { return root_; }
  /// `None` if the key is left out.
  [[nodiscard]] Value at(Value dict, std::string_view key);
  /// A dict's are its keys and values in turn. `None` has no items.
  [[nodiscard]] std::span<const Value> items(Value container);
  /// Empty for `None`.
  [[nodiscard]] std::string_view text(Value value);
  /// JSON dumps have some numbers as text.
  [[nodiscard]] std::int64_t integer(Value value, std::int64_t if_none);

 private:
  class Unpickler;
  class JsonReader;

  [[nodiscard]] Value add_text(std::string_view text);
  [[nodiscard]] Value add_container(Value::Kind kind);
  void append(Value container, std::span<const Value> items);
  void spend(std::size_t steps);

  struct Container {
    std::vector<Value> items;
    std::size_t depth = 1;
  };

  Value root_;
  std::vector<std::string_view> texts_;
  std::deque<std::string> unescaped_;
  std::deque<Container> containers_;
  /// A pickle can name one large value again and again, so a few bytes could cost hours.
  std::size_t steps_left_;
};

}  // namespace shardsim::explain
