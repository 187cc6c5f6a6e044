#include "shardsim/bugs/substitutes.h"

#include <algorithm>
#include <array>

#include "shardsim/bugs/split_rules.h"
#include "shardsim/modules/parts.h"

namespace shardsim::sim {
namespace {

struct Substitute {
  std::string_view bug;
  void (*apply)(Rank rank, Parts& parts);
};

constexpr std::array kSubstitutes = {
    Substitute{"mch-global-size-from-local",
               [](Rank rank, Parts& parts) {
                 parts.split_rule = std::make_shared<SlotsFromLocalSize>(rank);
               }},
};

}  // namespace

std::vector<std::string> injectable_bugs() {
  std::vector<std::string> ids;
  ids.reserve(kSubstitutes.size());
  for (const Substitute& substitute : kSubstitutes) ids.emplace_back(substitute.bug);
  std::ranges::sort(ids);
  return ids;
}

void inject(std::string_view bug, Rank rank, Parts& parts) {
  const auto* const found = std::ranges::find(kSubstitutes, bug, &Substitute::bug);
  if (found == kSubstitutes.end()) {
    throw InputError("there is no injectable bug \"" + std::string(bug) + "\"",
                     "`shardsim repro --list` shows them all.");
  }
  found->apply(rank, parts);
}

}  // namespace shardsim::sim
