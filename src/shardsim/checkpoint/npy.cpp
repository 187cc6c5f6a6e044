#include "shardsim/checkpoint/npy.h"

#include <algorithm>
#include <charconv>
#include <set>

#include "shardsim/os/format_error.h"

namespace shardsim::io {
namespace {

constexpr const char* kMalformedNpy = "its header is not the dictionary that NumPy writes";

/// Takes Python's literals off the front of a text.
class PythonLiterals {
 public:
  explicit PythonLiterals(std::string_view text) : rest_(text) {}

  [[nodiscard]] bool at_end() {
    skip_spaces();
    return rest_.empty();
  }

  bool accept(std::string_view token) {
    skip_spaces();
    if (!rest_.starts_with(token)) return false;
    rest_.remove_prefix(token.size());
    return true;
  }

  void expect(std::string_view token) { require_format(accept(token), kMalformedNpy); }

  /// Calls `take_item` up to `closing`. The last item may have a comma too.
  template <typename TakeItem>
  void items_until(std::string_view closing, const TakeItem& take_item) {
    while (!accept(closing)) {
      take_item();
      if (!accept(",")) return expect(closing);
    }
  }

  std::string string() {
    const std::string_view quote = accept("\"") ? "\"" : "'";
    if (quote == "'") expect(quote);
    const std::size_t end = rest_.find(quote);
    require_format(end != std::string_view::npos, kMalformedNpy);
    std::string text(rest_.substr(0, end));
    rest_.remove_prefix(end + 1);
    return text;
  }

  bool boolean() {
    if (accept("True")) return true;
    expect("False");
    return false;
  }

  std::int64_t count() {
    skip_spaces();
    std::int64_t value = 0;
    const auto [end, error] = std::from_chars(rest_.data(), rest_.data() + rest_.size(), value);
    require_format(error == std::errc() && value >= 0, "its shape is not a tuple of sizes");
    rest_.remove_prefix(end - rest_.data());
    accept("L");  // Python 2 marks long integers so.
    return value;
  }

 private:
  void skip_spaces() {
    rest_.remove_prefix(std::min(rest_.find_first_not_of(" \t\r\n"), rest_.size()));
  }

  std::string_view rest_;
};

}  // namespace

NpyHeader parse_npy_header(std::string_view text) {
  PythonLiterals literals(text);
  NpyHeader header;
  std::set<std::string> keys;
  literals.expect("{");
  literals.items_until("}", [&] {
    const std::string key = literals.string();
    require_format(keys.insert(key).second, kMalformedNpy);
    literals.expect(":");
    if (key == "descr") {
      require_format(!literals.accept("["), "it holds records, not floats");
      header.descr = literals.string();
    } else if (key == "fortran_order") {
      header.fortran_order = literals.boolean();
    } else {
      require_format(key == "shape", kMalformedNpy);
      literals.expect("(");
      literals.items_until(")", [&] { header.shape.push_back(literals.count()); });
    }
  });
  require_format(keys.size() == 3 && literals.at_end(), kMalformedNpy);
  return header;
}

}  // namespace shardsim::io
