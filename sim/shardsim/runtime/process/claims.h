#pragma once

#include <map>
#include <string>
#include <vector>

#include "shardsim/os/json_values.h"
#include "shardsim/runtime/process/job.h"

namespace shardsim::sim::runtime {

/// What ranks say of their own values and files, which is compared without stopping them.
/// python/shardsim/torch/values/replicas.py makes the claims.
class Claims {
 public:
  /// A claim has a text for each of some names, and is compared with the other claims of its key.
  /// One with a "problem" is a rank's own finding, and an "update" is left to the oracle. One with
  /// a "rank" was made on that rank's behalf. A problem with "if_shared" counts only if another
  /// rank names the same resource there.
  void add(const Json& claim, Rank rank);
  /// What a rank says as it ends: its counts, coverage, records, files and unwaited calls.
  void add_summary(const Json& request, JobReport& job);

  /// Compares what is left, and adds the first finding of each check and warning of each kind.
  void close(JobReport& job);

 private:
  struct Claim {
    Json json;
    Rank rank;
  };

  void add_problem(const Claim& claim);
  void compare(std::vector<Claim> claims);
  void report(const Json& claim, JobFinding finding);
  void find_file_race();

  std::map<std::string, std::vector<Claim>> open_;
  std::map<std::string, std::vector<Claim>> problems_;  ///< By check: each rank's first.
  std::map<std::string, std::vector<Claim>> accesses_;  ///< By path.
  std::map<std::string, std::vector<Claim>> users_;     ///< By resource.
  std::vector<ReportedUpdate> updates_;
  std::map<std::string, std::int64_t> counts_;
  std::map<std::string, JobFinding> findings_;
  std::map<std::string, std::string> warnings_;
};

}  // namespace shardsim::sim::runtime
