#include <algorithm>
#include <span>
#include <utility>

#include "shardsim/core/index.h"
#include "shardsim/core/text.h"
#include "shardsim/scenario/format/document.h"
#include "shardsim/scenario/suggest.h"

namespace shardsim::sim {
namespace {

class Override {
 public:
  explicit Override(const std::string& assignment)
      : source_(std::make_shared<const std::string>("--set " + escape_controls(assignment))) {
    const std::size_t equals = split_key(assignment);
    value_ = parse_value(std::string(trim_blanks(std::string_view(assignment).substr(equals + 1))));
    mark(value_);
  }

  void apply(Node& document) const { assign(document, parts_); }

 private:
  [[noreturn]] void refuse(std::string cause, std::string remedy) const {
    throw InputError(std::move(cause), std::move(remedy), {*source_});
  }

  /// Returns where the key ends.
  std::size_t split_key(std::string_view text) {
    std::string part;
    char quote = 0;
    for (std::size_t i = 0; i < text.size() && parts_.size() < kMaxNesting; ++i) {
      const char c = text[i];
      if (quote == 0 ? c == '"' || c == '\'' : c == quote) {
        quote = quote == 0 ? c : '\0';
      } else if (quote == 0 && (c == '.' || c == '[' || c == '=')) {
        if (part.empty()) break;
        parts_.push_back(std::exchange(part, ""));
        if (c == '=') return i;
      } else if (quote != 0 || (c != ']' && c != ' ')) {
        part += c;
      }
    }
    refuse("this is not KEY=VALUE",
           "Write it as in steps=8, tables.item.pooling=mean or tables[0].num_embeddings=4096.");
  }

  [[nodiscard]] Node parse_value(const std::string& text) const {
    try {
      Node document = read_toml("value = " + text, *source_);
      if (document.children.size() == 1 && document.children[0].kind != Node::Kind::Date) {
        return std::move(document.children[0]);
      }
    } catch (const InputError&) {
      if (text.find_first_of("[{\"'") == 0) {
        refuse("the value is not valid TOML",
               R"(Quote the text in it, and keep the shell off it: --set 'KEY=["a", "b"]'.)");
      }
    }
    return {.kind = Node::Kind::String, .text = text};
  }

  void mark(Node& node) const {
    node.source = source_;
    node.line = 0;
    for (Node& child : node.children) mark(child);
  }

  /// A name wins over an index, for a table whose name is a number.
  std::vector<Node*> select(Node& list, const std::string& part) const {
    std::vector<Node*> selected;
    std::vector<std::string> names;
    for (Node& child : list.children) {
      const Node* name = child.find("name");
      if (name != nullptr) names.push_back(name->text);
      if (part == "*" || (name != nullptr && name->text == part)) selected.push_back(&child);
    }
    if (!selected.empty()) return selected;
    const auto index = parse_id(part);
    if (index && *index >= 0 && *index < count_of(list.children)) return {&list.children[*index]};
    refuse(excerpt(list.key) + " has no entry " + excerpt(part),
           index || names.empty()
               ? "It has " + std::to_string(list.children.size()) + ", numbered from 0."
               : suggest_name(part, names));
  }

  void assign(Node& node, std::span<const std::string> parts) const {
    if (parts.empty()) {
      std::string key = std::move(node.key);
      node = value_;
      node.key = std::move(key);
    } else if (node.kind == Node::Kind::List) {
      for (Node* child : select(node, parts.front())) assign(*child, parts.subspan(1));
    } else if (node.kind == Node::Kind::Table) {
      const auto found = std::ranges::find(node.children, parts.front(), &Node::key);
      assign(found != node.children.end()
                 ? *found
                 : node.children.emplace_back(Node{.key = parts.front(), .source = source_}),
             parts.subspan(1));
    } else {
      refuse(excerpt(node.key) + " is a single value, with no " + excerpt(parts.front()) + " in it",
             "Set it as a whole.");
    }
  }

  std::shared_ptr<const std::string> source_;
  std::vector<std::string> parts_;
  Node value_;
};

}  // namespace

void apply_override(Node& document, const std::string& assignment) {
  Override(assignment).apply(document);
}

}  // namespace shardsim::sim
