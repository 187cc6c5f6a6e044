#include "shardsim/scenario/format/section.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "shardsim/core/text.h"
#include "shardsim/scenario/suggest.h"

namespace shardsim::sim {

Section::Section(const Node* input, std::string path, KeyLocations& locations,
                 const Section* parent)
    : input_(input), path_(std::move(path)), locations_(&locations), parent_(parent) {}

void Section::read(const Node& document, KeyLocations& locations, const Keys& keys) {
  Section section(&document, "", locations, nullptr);
  keys(section);
  section.finish();
}

Node Section::write(KeyLocations& locations, const Keys& keys) {
  Section section(nullptr, "", locations, nullptr);
  keys(section);
  return std::move(section.output_);
}

Node Section::write_in_full(const Keys& keys) {
  KeyLocations none;
  return write(none, [&](Section& section) {
    section.in_full_ = true;
    keys(section);
  });
}

std::string Section::path_of(std::string_view key) const {
  return path_ + (path_.empty() ? "" : ".") + std::string(key);
}

const Node* Section::peek(std::string_view key) const {
  return reading() ? input_->find(key) : nullptr;
}

const Node* Section::take(std::string_view key) {
  if (std::ranges::find(known_, key) == known_.end()) known_.push_back(key);
  const Node* node = peek(key);
  const auto alias = aliases_.find(key);
  if (const Node* other = alias == aliases_.end() ? nullptr : peek(alias->second)) {
    if (node != nullptr && node->line > 0 && other->line > 0) {
      throw InputError(fmt::format("{} is given twice, once as {}", path_of(key), other->key),
                       "Keep one of them.", other->location());
    }
    // An override wins over the file, however either spells the key.
    if (node == nullptr || other->line == 0) node = other;
  }
  if (node != nullptr) (*locations_)[path_of(key)] = node->location();
  return node;
}

void Section::put(std::string_view key, Node value) {
  value.key = key;
  output_.children.push_back(std::move(value));
}

bool Section::was_given(std::string_view key) const { return locations_->contains(path_of(key)); }

void Section::alias(std::string_view other, std::string_view key) {
  aliases_[key] = other;
  known_.push_back(other);
}

void Section::only_when(bool holds, std::string condition, const std::function<void()>& fields) {
  applies_ = holds;
  condition_ = std::move(condition);
  fields();
  applies_ = true;
}

void Section::child(std::string_view key, const Keys& keys) { visit_child(key, keys, false); }

Section Section::visit(const Node* input, std::string path, const Keys& keys) const {
  if (input != nullptr && input->kind != Node::Kind::Table) {
    refuse_value(*input, path, "a table of keys", "Write it as { key = value, ... }.");
  }
  Section section(input, std::move(path), *locations_, this);
  keys(section);
  if (input != nullptr) section.finish();
  return section;
}

void Section::visit_child(std::string_view key, const Keys& keys, bool switches_on) {
  if (!reading()) {
    Node table = visit(nullptr, path_of(key), keys).output_;
    if (switches_on || !table.children.empty()) put(key, std::move(table));
    return;
  }
  const Node* node = take(key);
  const Node& place = node != nullptr ? *node : *input_;
  const Node empty{.source = place.source, .line = place.line};
  const bool has_no_keys = node == nullptr || (switches_on && node->kind == Node::Kind::Boolean);
  visit(has_no_keys ? &empty : node, path_of(key), keys);
}

bool Section::is_switched_on(std::string_view key) {
  const Node* node = take(key);
  return node != nullptr && (node->kind != Node::Kind::Boolean || node->integer != 0);
}

std::size_t Section::list_size(std::string_view key) {
  const Node* node = take(key);
  if (node == nullptr) return 0;
  if (node->kind != Node::Kind::List) {
    refuse_value(*node, path_of(key), "a list of tables",
                 fmt::format("Start each with [[{}]], in double brackets.", key));
  }
  return node->children.size();
}

void Section::visit_list(std::string_view key, std::size_t size,
                         const std::function<void(Section&, std::size_t)>& keys_of) {
  Node list{.kind = Node::Kind::List};
  const Node* given = peek(key);
  for (std::size_t i = 0; i < size; ++i) {
    const std::string path = fmt::format("{}[{}]", path_of(key), i);
    const Node* node = given != nullptr ? &given->children[i] : nullptr;
    if (node != nullptr) (*locations_)[path] = node->location();
    list.children.push_back(
        visit(node, path, [&](Section& section) { keys_of(section, i); }).output_);
  }
  if (!reading() && size > 0) put(key, std::move(list));
}

void Section::note_missing(std::string_view key) {
  if (missing_.empty()) missing_ = key;
}

// Unknown keys come first, since a required key is usually missing because it is misspelled.
void Section::finish() const {
  for (const Node& node : input_->children) {
    if (std::ranges::find(known_, node.key) == known_.end()) refuse_unknown(node);
  }
  if (missing_.empty()) return;
  throw InputError(fmt::format("{} has no {}", path_, missing_),
                   fmt::format("Add {} = ... to it.", missing_), input_->location());
}

void Section::refuse_unknown(const Node& node) const {
  std::string remedy = suggest_name(node.key, known_);
  for (const Section* outer = parent_; outer != nullptr; outer = outer->parent_) {
    if (std::ranges::find(outer->known_, node.key) == outer->known_.end()) continue;
    remedy = outer->path_.empty() ? "It belongs at the top of the file, above the first [section]."
                                  : fmt::format("It belongs directly in {}.", outer->path_);
    break;
  }
  throw InputError("unknown key " + excerpt(node.key) + (path_.empty() ? "" : " in " + path_),
                   remedy, node.location());
}

void Section::refuse_idle(const Node& node) const {
  throw InputError(fmt::format("{} does nothing unless {}", path_of(node.key), condition_),
                   "Remove it, or change the key that it depends on.", node.location());
}

}  // namespace shardsim::sim
