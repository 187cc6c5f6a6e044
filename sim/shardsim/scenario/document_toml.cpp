#include <toml++/toml.h>

#include <algorithm>

#include "shardsim/data/text.h"
#include "shardsim/scenario/document.h"

namespace shardsim::sim {
namespace {

using SharedName = std::shared_ptr<const std::string>;

[[noreturn]] void refuse_nesting(SourceLocation location) {
  throw InputError("values are nested more than " + std::to_string(kMaxNesting) + " deep",
                   "No key lies that deep; check the brackets and the dots.", std::move(location));
}

/// toml++ limits the nesting of brackets, but follows a dotted key until the stack overflows.
void refuse_endless_keys(std::string_view text, const std::string& source) {
  constexpr int kMaxDots = 128;
  std::int64_t line = 1;
  int dots = 0;
  char closer = 0;  // Of the string or comment that is open.
  for (std::size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    if (c == '\n') {
      ++line;
      dots = 0;
      closer = 0;
    } else if (closer != 0) {
      if (c == closer) closer = 0;
      if (c == '\\' && closer == '"') ++i;
    } else if (c == '"' || c == '\'' || c == '#') {
      closer = c == '#' ? '\n' : c;
    } else if (c == ',') {
      dots = 0;
    } else if (c == '.' && ++dots > kMaxDots) {
      refuse_nesting({source, line});
    }
  }
}

Node from_toml(const toml::node& value, const SharedName& source, std::size_t depth) {
  Node node{.source = source, .line = value.source().begin.line};
  if (depth > kMaxNesting) refuse_nesting(node.location());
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

}  // namespace

Node read_toml(std::string_view text, const std::string& source) {
  refuse_endless_keys(text, source);
  try {
    return from_toml(toml::parse(text), std::make_shared<const std::string>(source), 0);
  } catch (const toml::parse_error& error) {
    throw InputError("not valid TOML at column " + std::to_string(error.source().begin.column) +
                         ": " + escape_controls(error.description()),
                     toml_remedy(error.description()), {source, error.source().begin.line});
  }
}

}  // namespace shardsim::sim
