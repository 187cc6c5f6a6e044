#include "shardsim/bugs/substitutes.h"

#include <algorithm>

#include "shardsim/bugs/faults.h"

namespace shardsim::sim {
namespace {

using faults::Fault;

const std::vector<Fault>& all_faults() {
  static const std::vector<Fault> kAll = [] {
    std::vector<Fault> all;
    for (const std::vector<Fault>& group :
         {faults::plan_faults(), faults::router_faults(), faults::kernel_faults(),
          faults::remapper_faults(), faults::pipeline_faults(), faults::communicator_faults(),
          faults::codec_faults(), faults::device_faults()}) {
      all.insert(all.end(), group.begin(), group.end());
    }
    std::ranges::sort(all, {}, &Fault::bug);
    return all;
  }();
  return kAll;
}

const Fault& fault_of(std::string_view bug) {
  const auto found = std::ranges::find(all_faults(), bug, &Fault::bug);
  if (found != all_faults().end()) return *found;
  throw InputError("there is no injectable bug \"" + std::string(bug) + "\"",
                   "`shardsim repro --list` shows them all.");
}

}  // namespace

std::vector<std::string> injectable_bugs() {
  std::vector<std::string> ids;
  for (const Fault& fault : all_faults()) ids.emplace_back(fault.bug);
  return ids;
}

void inject(std::string_view bug, RankParts& parts) {
  if (const auto apply = fault_of(bug).apply) apply(parts);
}

std::vector<std::string> waits_dropped_by(std::string_view bug) {
  const char* label = bug.empty() ? nullptr : fault_of(bug).dropped_wait;
  if (label == nullptr) return {};
  return {label};
}

}  // namespace shardsim::sim
