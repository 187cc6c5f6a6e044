#include <fmt/core.h>
#include <toml++/toml.h>

#include <algorithm>
#include <utility>

#include "shardsim/core/text.h"
#include "shardsim/scenario/format/document.h"

namespace shardsim::sim {
namespace {

InputError toml_nesting_error(SourceLocation location) {
  return {fmt::format("values are nested more than {} deep", kMaxNesting),
          "No key lies that deep; check the brackets and the dots.", std::move(location)};
}

/// It need agree with toml++ on where strings and comments end only up to the first mistake.
class TomlScreen {
 public:
  TomlScreen(std::string_view text, const std::string& source) : rest_(text), source_(source) {}

  std::string run() {
    constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
    if (rest_.starts_with(kByteOrderMark)) pass(kByteOrderMark.size());
    while (!rest_.empty()) {
      const char c = rest_.front();
      if (c == '"' || c == '\'') {
        pass_string(c);
      } else if (c == '#') {
        pass(rest_.find('\n'));
      } else if (in_value_ && c != '[' && c != '{' && !ends_value(c)) {
        // toml++ reads a word to its end before it judges it, so a quote in it opens nothing.
        while (!rest_.empty() && !ends_value(rest_.front())) pass_bare();
      } else {
        follow_structure(c);
        pass_bare();
      }
    }
    return std::move(passed_);
  }

 private:
  static bool ends_value(char c) {
    return std::string_view(" \t\r\n,]}#").find(c) != std::string_view::npos;
  }

  void follow_structure(char c) {
    constexpr int kMaxDots = 128;
    if (c == '.' && ++dots_ > kMaxDots) throw toml_nesting_error(here());
    if (c == '=' || c == '\n') dots_ = 0;
    if (c == '=') in_value_ = true;
    if (in_value_ && (c == '[' || c == '{')) brackets_.push_back(c);
    // toml++ would give its own, higher limit.
    if (brackets_.size() > kMaxNesting) throw toml_nesting_error(here());
    if ((c == ']' || c == '}') && !brackets_.empty()) brackets_.pop_back();
    if (c == '{' || c == ',' || c == '\n') in_value_ = brackets_.ends_with('[');
  }

  void pass_bare() {
    if (is_beyond_ascii()) {
      refuse_character("outside quotes",
                       "Put text, and keys with such letters, in straight quotes, and use plain "
                       "spaces between them.");
    }
    pass(1);
  }

  void pass_string(char quote) {
    const bool is_long = rest_.starts_with(std::string(3, quote));
    const std::string closer(is_long ? 3 : 1, quote);
    pass(closer.size());
    while (!rest_.empty() && !rest_.starts_with(closer)) {
      if (!is_long && rest_.front() == '\n') return;
      const bool is_escape = quote == '"' && rest_.front() == '\\';
      pass(1);
      if (is_escape) pass_escaped(is_long);
    }
    // A long string may end with one or two quotes of its own.
    pass(is_long ? std::min<std::size_t>(rest_.find_first_not_of(quote), 5) : 1);
  }

  /// In a long string, toml++ looks for the end of the white space after a backslash.
  void pass_escaped(bool is_long) {
    const std::size_t blanks = is_long ? rest_.find_first_not_of(" \t\r\n") : 0;
    if (blanks == 0 && is_beyond_ascii()) {
      refuse_character("after a backslash",
                       "Write a path with forward slashes, or in single quotes.");
    }
    pass(std::max<std::size_t>(blanks, 1));
    if (blanks == 0 || !is_beyond_ascii()) return;
    const Character character = first_character(rest_);
    if (!character.is_valid) return;
    passed_ += fmt::format("\\U{:08X}", static_cast<std::uint32_t>(character.code));
    rest_.remove_prefix(character.size_bytes);
  }

  void pass(std::size_t size) {
    const std::string_view part = rest_.substr(0, size);
    passed_ += part;
    rest_.remove_prefix(part.size());
  }

  [[nodiscard]] bool is_beyond_ascii() const {
    return !rest_.empty() && static_cast<unsigned char>(rest_.front()) > 0x7F;
  }

  [[nodiscard]] SourceLocation here() const {
    return {source_, 1 + std::ranges::count(passed_, '\n')};
  }

  [[noreturn]] void refuse_character(std::string_view place, std::string remedy) const {
    const Character character = first_character(rest_);
    const std::string name =
        character.is_valid
            ? fmt::format("{} (U+{:04X})", excerpt(rest_.substr(0, character.size_bytes)),
                          static_cast<std::uint32_t>(character.code))
            : "a byte that is not UTF-8";
    throw InputError(fmt::format("not valid TOML: {} stands {}", name, place), std::move(remedy),
                     here());
  }

  std::string_view rest_;
  const std::string& source_;
  std::string passed_;
  std::string brackets_;  ///< Of the lists and inline tables that are open.
  bool in_value_ = false;
  int dots_ = 0;  ///< In the current key.
};

using SharedName = std::shared_ptr<const std::string>;

Node from_toml(const toml::node& value, const SharedName& source, std::size_t depth) {
  Node node{.source = source, .line = value.source().begin.line};
  if (depth > kMaxNesting) throw toml_nesting_error(node.location());
  if (const auto* table = value.as_table()) {
    for (const auto& [key, child] : *table) {
      node.children.push_back(from_toml(child, source, depth + 1));
      node.children.back().key = key.str();
    }
    // toml++ sorts keys by name, and the first mistake in the file should be the one reported.
    std::ranges::stable_sort(node.children, {}, &Node::line);
  } else if (const auto* list = value.as_array()) {
    node.kind = Node::Kind::List;
    for (const auto& child : *list) node.children.push_back(from_toml(child, source, depth + 1));
  } else if (const auto* boolean = value.as_boolean()) {
    node.kind = Node::Kind::Boolean;
    node.integer = boolean->get() ? 1 : 0;
  } else if (const auto* integer = value.as_integer()) {
    node.kind = Node::Kind::Integer;
    node.integer = integer->get();
  } else if (const auto* real = value.as_floating_point()) {
    node.kind = Node::Kind::Real;
    node.real = real->get();
  } else if (const auto* text = value.as_string()) {
    node.kind = Node::Kind::String;
    node.text = text->get();
  } else {
    node.kind = Node::Kind::Date;
  }
  return node;
}

std::string toml_remedy(std::string_view description) {
  const auto mentions = [&](std::string_view word) {
    return description.find(word) != std::string_view::npos;
  };
  if (mentions("not representable") || mentions("exceeds")) {
    return "Integers end at 2^63 - 1. Write a larger id or seed in quotes.";
  }
  if (mentions("redefine")) return "Give each key and each [section] once.";
  if (mentions("escape")) return "Write a path with forward slashes, or in single quotes.";
  return "Write key = value, with text in straight quotes, booleans in lower case, lists in [ ], "
         "and each { } on one line.";
}

/// Text with the same meaning and the same lines that toml++ 3.3 can be trusted with, or an
/// InputError. That library follows a dotted key until the stack overflows, and its test for white
/// space is undefined for many letters beyond ASCII, such as "é".
std::string screen_toml(std::string_view text, const std::string& source) {
  return TomlScreen(text, source).run();
}

/// For text that is no scenario. People give each kind of file to the first command that they know.
void refuse_if_for_another_command(std::string_view text, const std::string& source) {
  const auto has = [&](std::string_view part) { return text.find(part) != text.npos; };
  const auto refuse = [&](const std::string& kind, const std::string& command) {
    throw InputError("this is " + kind + ", not a scenario",
                     "Give it to `shardsim " + command + "`.", {source});
  };
  if (has("[[tables]]") && !source.ends_with(".py")) return;
  if (source.ends_with(".py")) refuse("a Python script", "launch");
  if (has("WorkNCCL(") || has("ProcessGroupNCCL") || has("Timed out waiting") ||
      has("]: Traceback")) {
    refuse("the log of a job that failed", "explain");
  }
  if (has("| sharding type") || (has("FQN") && has("Compute Kernel")))
    refuse("a plan that TorchRec printed", "plan");
}

}  // namespace

Node read_toml(std::string_view text, const std::string& source) try {
  const std::string screened = screen_toml(text, source);
  // The planner's statistics are valid TOML, since each line starts with "#".
  if (text.find('=') == text.npos) refuse_if_for_another_command(text, source);
  try {
    return from_toml(toml::parse(screened), std::make_shared<const std::string>(source), 0);
  } catch (const toml::parse_error& error) {
    throw InputError("not valid TOML at column " + std::to_string(error.source().begin.column) +
                         ": " + escape_controls(error.description()),
                     toml_remedy(error.description()), {source, error.source().begin.line});
  }
} catch (const InputError&) {
  refuse_if_for_another_command(text, source);
  throw;
}

}  // namespace shardsim::sim
