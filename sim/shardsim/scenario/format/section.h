#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "shardsim/scenario/format/document.h"
#include "shardsim/scenario/format/values.h"

namespace shardsim::sim {

using KeyLocations = std::map<std::string, SourceLocation>;

/// One table of keys, which is being either read or written. A function that names each key once
/// serves both ways, so the reader and `to_toml` cannot drift apart. Reading refuses the keys that
/// the function did not name.
class Section {
 public:
  using Keys = std::function<void(Section&)>;

  /// Notes in `locations` where each key was.
  static void read(const Node& document, KeyLocations& locations, const Keys& keys);
  [[nodiscard]] static Node write(KeyLocations& locations, const Keys& keys);
  /// For a program to read: it has defaults and keys that do not apply too, and each float's exact
  /// value in place of its shortest digits. `keys` must name no child table.
  [[nodiscard]] static Node write_in_full(const Keys& keys);

  [[nodiscard]] bool reading() const { return input_ != nullptr; }
  [[nodiscard]] std::string path_of(std::string_view key) const;

  /// A key that is `fallback` when left out, and is left out when it is `fallback`.
  template <typename T>
  void field(std::string_view key, T& value, const std::type_identity_t<T>& fallback,
             Bounds bounds = {}) {
    if (in_full_) {
      put_in_full(key, value);
    } else if (!reading()) {
      if (value != fallback && applies_) put(key, encode(value));
    } else if (const Node* node = take(key)) {
      decode(*node, path_of(key), bounds, value);
      if (value != fallback && !applies_) refuse_idle(*node);
    } else {
      value = fallback;
    }
  }

  /// A field that is worked out from other keys when left out. Giving `fallback` stops that, so it
  /// is written back if it was given.
  template <typename T>
  void derived_field(std::string_view key, T& value, const std::type_identity_t<T>& fallback,
                     Bounds bounds = {}) {
    if (!reading() && was_given(key)) return put(key, encode(value));
    field(key, value, fallback, bounds);
  }

  template <typename T>
  void required(std::string_view key, T& value, Bounds bounds = {}) {
    if (in_full_) return put_in_full(key, value);
    if (!reading()) return put(key, encode(value));
    if (const Node* node = take(key)) return decode(*node, path_of(key), bounds, value);
    note_missing(key);
  }

  /// A table within this one. Leaving it out is the same as leaving out all its keys.
  void child(std::string_view key, const Keys& keys);

  /// A table whose presence switches a feature on. `true` and `false` may stand for it.
  template <typename T, typename KeysOf>
  void optional_child(std::string_view key, std::optional<T>& value, KeysOf keys_of) {
    if (reading() && is_switched_on(key)) value.emplace();
    if (value)
      visit_child(
          key, [&](Section& section) { keys_of(section, *value); }, true);
  }

  /// A list of tables. `keys_of` takes each one's section and index.
  template <typename T, typename KeysOf>
  void list(std::string_view key, std::vector<T>& values, KeysOf keys_of) {
    if (reading()) values.resize(list_size(key));
    visit_list(key, values.size(), keys_of);
  }

  /// Fields that only mean something under a condition, such as `type is "dlrm_v2"`. Otherwise they
  /// are not written, and a value other than the default is refused.
  void only_when(bool holds, std::string condition, const std::function<void()>& fields);

  /// Lets `key` be spelled `other`. Call it before the key is used.
  void alias(std::string_view other, std::string_view key);

  // For a key with a shape of its own.
  /// Null if the key is left out, or when writing.
  [[nodiscard]] const Node* take(std::string_view key);
  /// Looks without making the key a known one.
  [[nodiscard]] const Node* peek(std::string_view key) const;
  void put(std::string_view key, Node value);
  [[nodiscard]] bool was_given(std::string_view key) const;

 private:
  Section(const Node* input, std::string path, KeyLocations& locations, const Section* parent);

  template <typename T>
  void put_in_full(std::string_view key, const T& value) {
    put(key, encode(value));
  }
  void put_in_full(std::string_view key, float value) { put(key, encode(double{value})); }
  template <typename T>
  void put_in_full(std::string_view key, const std::optional<T>& value) {
    if (value) put_in_full(key, *value);
  }

  Section visit(const Node* input, std::string path, const Keys& keys) const;
  void visit_child(std::string_view key, const Keys& keys, bool switches_on);
  void visit_list(std::string_view key, std::size_t size,
                  const std::function<void(Section&, std::size_t)>& keys_of);
  bool is_switched_on(std::string_view key);
  std::size_t list_size(std::string_view key);
  void note_missing(std::string_view key);
  void finish() const;
  [[noreturn]] void refuse_idle(const Node& node) const;
  [[noreturn]] void refuse_unknown(const Node& node) const;

  const Node* input_;
  Node output_;
  std::string path_;
  KeyLocations* locations_;
  const Section* parent_;
  std::vector<std::string_view> known_;
  std::map<std::string_view, std::string_view> aliases_;
  std::string_view missing_;
  bool in_full_ = false;
  bool applies_ = true;
  std::string condition_;
};

}  // namespace shardsim::sim
