#include "shardsim/scenario/suggest.h"

#include <algorithm>
#include <numeric>
#include <vector>

#include "shardsim/core/text.h"

namespace shardsim::sim {
namespace {

/// Insertions, deletions, changes and swaps of neighbours.
std::size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector<std::size_t> before(b.size() + 1);
  std::vector<std::size_t> above(b.size() + 1);
  std::vector<std::size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (std::size_t i = 1; i <= a.size(); ++i) {
    before.swap(above);
    above.swap(row);
    row[0] = i;
    for (std::size_t j = 1; j <= b.size(); ++j) {
      const std::size_t change = a[i - 1] == b[j - 1] ? 0 : 1;
      row[j] = std::min({above[j] + 1, row[j - 1] + 1, above[j - 1] + change});
      if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1]) {
        row[j] = std::min(row[j], before[j - 2] + 1);
      }
    }
  }
  return row.back();
}

std::vector<std::string_view> views_of(std::span<const std::string> names) {
  return {names.begin(), names.end()};
}

}  // namespace

std::optional<std::string> nearest_name(std::string_view name,
                                        std::span<const std::string_view> candidates) {
  constexpr std::size_t kMaxCompared = 128;
  const std::string given = fold_name(name.substr(0, kMaxCompared));
  std::optional<std::string> nearest;
  std::size_t least = std::string::npos;
  for (const std::string_view candidate : candidates) {
    const std::string known = fold_name(candidate.substr(0, kMaxCompared));
    const std::size_t distance = edit_distance(given, known);
    const bool is_slip = distance <= std::max<std::size_t>(1, given.size() / 3);
    const bool is_part = given.size() >= 3 && known.find(given) != std::string::npos;
    if ((is_slip || is_part) && distance < least) {
      least = distance;
      nearest = candidate;
    }
  }
  return nearest;
}

std::optional<std::string> nearest_name(std::string_view name,
                                        std::span<const std::string> candidates) {
  return nearest_name(name, views_of(candidates));
}

std::string suggest_name(std::string_view name, std::span<const std::string_view> candidates) {
  if (const auto nearest = nearest_name(name, candidates)) {
    return "Did you mean " + excerpt(*nearest) + "?";
  }
  constexpr std::size_t kMaxListed = 40;
  std::string list;
  for (std::size_t i = 0; i < std::min(candidates.size(), kMaxListed); ++i) {
    list += (i == 0 ? "" : ", ") + escape_controls(candidates[i]);
  }
  if (candidates.size() > kMaxListed) {
    list += " and " + std::to_string(candidates.size() - kMaxListed) + " more";
  }
  return candidates.empty() ? "There are none to choose from." : "Choose from: " + list + ".";
}

std::string suggest_name(std::string_view name, std::span<const std::string> candidates) {
  return suggest_name(name, views_of(candidates));
}

}  // namespace shardsim::sim
