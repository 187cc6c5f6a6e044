#include "shardsim/scenario/format/document.h"

#include <algorithm>
#include <array>
#include <charconv>

#include "shardsim/core/text.h"

namespace shardsim::sim {

std::string toml_string(std::string_view text) {
  std::string escaped;
  for (const char c : text) {
    if (c == '"' || c == '\\') escaped += '\\';
    escaped += c;
  }
  return '"' + escape_controls(escaped) + '"';
}

namespace {

std::string toml_real(double value) {
  std::array<char, 32> digits{};
  std::string text(digits.data(), std::to_chars(digits.begin(), digits.end(), value).ptr);
  return text.find_first_not_of("-0123456789") == std::string::npos ? text + ".0" : text;
}

std::string toml_assignment(const Node& node) {
  const bool is_bare = !node.key.empty() && std::ranges::all_of(node.key, [](char c) {
    return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || (c >= '0' && c <= '9') || c == '_';
  });
  return (is_bare ? node.key : toml_string(node.key)) + " = " + write_toml_value(node);
}

std::string join_children(const Node& node, std::string (*write)(const Node&),
                          std::string_view separator) {
  std::string text;
  for (const Node& child : node.children) {
    if (!text.empty()) text += separator;
    text += write(child);
  }
  return text;
}

std::string toml_block(const std::string& header, const Node& table) {
  const std::string body = join_children(table, toml_assignment, "\n");
  return "\n" + header + "\n" + body + (body.empty() ? "" : "\n");
}

}  // namespace

SourceLocation Node::location() const { return {source ? *source : "", line}; }

const Node* Node::find(std::string_view child_key) const {
  const auto found = std::ranges::find(children, child_key, &Node::key);
  return found == children.end() ? nullptr : &*found;
}

std::string write_toml_value(const Node& value) {
  switch (value.kind) {
    case Node::Kind::Table:
      return value.children.empty() ? "{}"
                                    : "{ " + join_children(value, toml_assignment, ", ") + " }";
    case Node::Kind::List:
      return "[" + join_children(value, write_toml_value, ", ") + "]";
    case Node::Kind::Boolean:
      return value.integer != 0 ? "true" : "false";
    case Node::Kind::Integer:
      return std::to_string(value.integer);
    case Node::Kind::Unsigned:
      return toml_string(std::to_string(static_cast<std::uint64_t>(value.integer)));
    case Node::Kind::Real:
      return toml_real(value.real);
    case Node::Kind::String:
    case Node::Kind::Date:
      break;
  }
  return toml_string(value.text);
}

std::string write_toml(const Node& document) {
  std::string keys;
  std::string blocks;
  for (const Node& node : document.children) {
    if (node.kind == Node::Kind::Table) {
      blocks += toml_block("[" + node.key + "]", node);
    } else if (!node.children.empty() && node.children.front().kind == Node::Kind::Table) {
      for (const Node& table : node.children) blocks += toml_block("[[" + node.key + "]]", table);
    } else {
      keys += toml_assignment(node) + "\n";
    }
  }
  return keys + blocks;
}

}  // namespace shardsim::sim
