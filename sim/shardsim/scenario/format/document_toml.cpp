#include <toml++/toml.h>

#include <algorithm>

#include "shardsim/core/text.h"
#include "shardsim/scenario/format/document.h"

namespace shardsim::sim {
namespace {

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

}  // namespace

Node read_toml(std::string_view text, const std::string& source) {
  const std::string screened = screen_toml(text, source);
  try {
    return from_toml(toml::parse(screened), std::make_shared<const std::string>(source), 0);
  } catch (const toml::parse_error& error) {
    throw InputError("not valid TOML at column " + std::to_string(error.source().begin.column) +
                         ": " + escape_controls(error.description()),
                     toml_remedy(error.description()), {source, error.source().begin.line});
  }
}

}  // namespace shardsim::sim
