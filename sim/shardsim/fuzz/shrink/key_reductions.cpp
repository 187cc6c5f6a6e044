#include <algorithm>
#include <bit>
#include <set>

#include "shardsim/fuzz/shrink/reductions.h"
#include "shardsim/scenario/format/document.h"
#include "shardsim/scenario/format/format.h"

namespace shardsim::sim::fuzz {
namespace {

/// The position among its siblings of each node on the way from the top.
using NodePath = std::vector<std::size_t>;
using NodeVisitor = std::function<void(const Node&, const NodePath&)>;

// Literal batches have reductions of their own.
void visit_options(const Node& parent, NodePath& path, const NodeVisitor& visit) {
  for (std::size_t i = 0; i < parent.children.size(); ++i) {
    const Node& child = parent.children[i];
    if (path.empty() && (child.key == "batches" || child.key == "format")) continue;
    path.push_back(i);
    visit(child, path);
    visit_options(child, path, visit);
    path.pop_back();
  }
}

void for_each_option(const Scenario& scenario, const NodeVisitor& visit) {
  NodePath path;
  visit_options(read_toml(to_toml(scenario), ""), path, visit);
}

/// Removes the node, or with a `number` sets it.
Edit edit_at(NodePath path, std::optional<std::int64_t> number) {
  return [path = std::move(path), number](Scenario& scenario) {
    Node document = read_toml(to_toml(scenario), "");
    std::vector<Node>* siblings = &document.children;
    for (std::size_t i = 0; i + 1 < path.size(); ++i) siblings = &(*siblings)[path[i]].children;
    if (number) {
      (*siblings)[path.back()].integer = *number;
    } else {
      siblings->erase(siblings->begin() + static_cast<std::ptrdiff_t>(path.back()));
    }
    scenario = parse_scenario(write_toml(document));
  };
}

}  // namespace

std::vector<std::int64_t> numbers_below(std::int64_t number) {
  if (number <= 0) return {};
  const auto power =
      static_cast<std::int64_t>(std::bit_floor(static_cast<std::uint64_t>(number - 1)));
  std::set<std::int64_t> numbers = {0, 1, 2, 3, 4, 5, number / 2, number / 2 + 1, power, power + 1};
  // From a large number, steps of one would use up the effort.
  numbers.insert(number <= 32 ? number - 1 : number - number / 4);
  return {numbers.begin(), numbers.lower_bound(number)};
}

Edits fewer_keys(const Scenario& scenario) {
  Edits edits;
  for_each_option(scenario, [&](const Node& /*node*/, const NodePath& path) {
    edits.push_back(edit_at(path, std::nullopt));
  });
  return edits;
}

Edits smaller_numbers(const Scenario& scenario) {
  Edits edits;
  for_each_option(scenario, [&](const Node& node, const NodePath& path) {
    if (node.kind != Node::Kind::Integer) return;
    // One seed is no simpler than another, beyond being short.
    const std::int64_t bound =
        node.key == "seed" ? std::min<std::int64_t>(node.integer, 6) : node.integer;
    for (const std::int64_t number : numbers_below(bound)) edits.push_back(edit_at(path, number));
  });
  return edits;
}

}  // namespace shardsim::sim::fuzz
