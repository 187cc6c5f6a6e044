#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "shardsim/checks/judge/record.h"
#include "shardsim/checks/verdict.h"
#include "shardsim/scenario/scenario.h"

// What a campaign's runs reached, measured from the runs and not from what the generator meant.
namespace shardsim::sim::fuzz {

/// One run's share. A bit stands for a position in the list of edges, of checks or of features.
struct Reach {
  std::uint64_t edges = 0;
  std::uint64_t checks = 0;  ///< Those that compared something.
  /// For each table that was given an id: its features, and those of the whole run.
  std::vector<std::uint64_t> features;
};

[[nodiscard]] Reach reach_of(const Scenario& scenario, const Verdict& verdict,
                             const Record& record);

struct Tally {
  std::string name;
  std::int64_t cases = 0;
};

struct CoverageSummary {
  std::vector<Tally> features;
  std::vector<Tally> edges;
  std::vector<Tally> checks;
  std::int64_t reached_pair_count = 0;
  /// Pairs of features that can go together on a table, and never did.
  std::vector<std::array<std::string, 2>> missed_pairs;

  [[nodiscard]] std::int64_t possible_pair_count() const {
    return reached_pair_count + count_of(missed_pairs);
  }
};

class Coverage {
 public:
  void add(const Reach& reach);
  /// With a fixed model, only features that it has or that were varied around it can be missed.
  [[nodiscard]] CoverageSummary summary(bool model_is_fixed) const;

 private:
  std::array<std::int64_t, 64> feature_cases_{};
  std::array<std::int64_t, 64> edge_cases_{};
  std::array<std::int64_t, 64> check_cases_{};
  std::array<std::uint64_t, 64> partners_{};
};

}  // namespace shardsim::sim::fuzz
