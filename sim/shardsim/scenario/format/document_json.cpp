#include <nlohmann/json.hpp>

#include <set>
#include <sstream>

#include "shardsim/core/text.h"
#include "shardsim/scenario/format/document.h"

namespace shardsim::sim {
namespace {

/// Receives nlohmann's events. They carry no position, so lines come from how far it has read.
class JsonBuilder {
 public:
  JsonBuilder(std::string_view text, const std::string& source)
      : text_(text),
        stream_(std::string(text)),
        source_(std::make_shared<const std::string>(source)) {}

  Node build() {
    open_.emplace_back();
    nlohmann::json::sax_parse(stream_, this, nlohmann::json::input_format_t::json,
                              /*strict=*/true, /*ignore_comments=*/true);
    std::vector<Node>& values = open_.front().node.children;
    if (values.empty() || values.front().kind != Node::Kind::Table) {
      throw InputError("the JSON is not an object", "Put the keys in { }.", here());
    }
    return std::move(values.front());
  }

  /// A null leaves its key out.
  bool null() {
    if (open_.back().node.kind != Node::Kind::List) return true;
    throw InputError("a list holds null", "Remove it, or give a value.", here());
  }
  bool boolean(bool value) { return add({.kind = Node::Kind::Boolean, .integer = value ? 1 : 0}); }
  bool number_integer(std::int64_t value) {
    return add({.kind = Node::Kind::Integer, .integer = value});
  }
  bool number_unsigned(std::uint64_t value) {
    const auto pattern = static_cast<std::int64_t>(value);
    return add(
        {.kind = pattern < 0 ? Node::Kind::Unsigned : Node::Kind::Integer, .integer = pattern});
  }
  bool number_float(double value, const std::string& /*text*/) {
    return add({.kind = Node::Kind::Real, .real = value});
  }
  bool string(const std::string& value) { return add({.kind = Node::Kind::String, .text = value}); }
  static bool binary(const nlohmann::json::binary_t& /*value*/) { return false; }
  bool start_object(std::size_t /*size*/) { return open(Node::Kind::Table); }
  bool start_array(std::size_t /*size*/) { return open(Node::Kind::List); }
  bool end_object() { return close(); }
  bool end_array() { return close(); }

  bool key(const std::string& name) {
    if (!open_.back().keys.insert(name).second) {
      throw InputError("the key " + excerpt(name) + " is given twice", "Keep one of them.", here());
    }
    key_ = name;
    return true;
  }

  bool parse_error(std::size_t /*position*/, const std::string& /*token*/,
                   const std::exception& error) {
    throw InputError("not valid JSON: " + json_error_cause(error.what()),
                     "Put keys and text in double quotes, and commas only between values.", here());
  }

 private:
  struct OpenNode {
    Node node;
    std::set<std::string> keys;
  };

  /// The last character read is left out: after a number it is the one that follows.
  std::int64_t line() {
    const auto read = static_cast<std::size_t>(
        std::streamoff(stream_.rdbuf()->pubseekoff(0, std::ios::cur, std::ios::in)));
    for (; counted_ + 1 < read; ++counted_) line_ += text_[counted_] == '\n' ? 1 : 0;
    return line_;
  }

  SourceLocation here() { return {*source_, line()}; }

  Node placed(Node node) {
    if (open_.back().node.kind == Node::Kind::Table) node.key = key_;
    node.source = source_;
    node.line = line();
    return node;
  }

  bool add(Node node) {
    open_.back().node.children.push_back(placed(std::move(node)));
    return true;
  }

  bool open(Node::Kind kind) {
    if (open_.size() > kMaxNesting) {
      throw InputError("values are nested more than " + std::to_string(kMaxNesting) + " deep",
                       "No key lies that deep; check the brackets.", here());
    }
    open_.push_back({placed({.kind = kind})});
    return true;
  }

  bool close() {
    Node node = std::move(open_.back().node);
    open_.pop_back();
    open_.back().node.children.push_back(std::move(node));
    return true;
  }

  std::string_view text_;
  std::istringstream stream_;
  std::shared_ptr<const std::string> source_;
  std::vector<OpenNode> open_;
  std::string key_;
  std::size_t counted_ = 0;
  std::int64_t line_ = 1;
};

}  // namespace

Node read_json(std::string_view text, const std::string& source) {
  return JsonBuilder(text, source).build();
}

}  // namespace shardsim::sim
