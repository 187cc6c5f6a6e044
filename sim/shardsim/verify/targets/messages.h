#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "shardsim/verify/targets/adapter.h"
#include "shardsim/verify/targets/declaration.h"

// The lines of docs/target-protocol.md: requests.cpp writes them, and answers.cpp reads them.
namespace shardsim::sim::targets {

inline constexpr std::int64_t kProtocolVersion = 1;

/// The rows that one request is about, by table.
struct RowTraffic {
  std::vector<RowList> load;
  std::vector<RowList> watch;
  std::vector<bool> complete;  ///< Whether `watch` has every row loaded so far.
};

[[nodiscard]] std::string hello_request(const std::string& factory);
[[nodiscard]] std::string case_request(const PlannedCase& planned,
                                       const std::vector<std::string_view>& needs,
                                       oracle::Differences differences,
                                       const std::vector<RowList>& load);
[[nodiscard]] std::string step_request(const PlannedCase& planned, const StepInputs& step,
                                       const RowTraffic& rows);
/// `requests` are a case's and its steps'.
[[nodiscard]] std::string script_request(const std::vector<std::string>& requests,
                                         const Finding& finding);

/// An answer of "unsupported" or "unavailable".
struct Refusal {
  std::string reason;
};

/// What was asked for, a refusal, or an "error" as a finding without its check.
template <typename Wanted>
using Answer = std::variant<Wanted, Refusal, Finding>;

// Each throws ProtocolError, naming the key at fault.
[[nodiscard]] Answer<Declaration> read_hello(std::string_view line);
/// Leaves the layouts empty unless the target observes them.
[[nodiscard]] Answer<TargetSetup> read_ready(std::string_view line, const Declaration& declaration,
                                             const PlannedCase& planned);
[[nodiscard]] Answer<std::vector<RankAnswer>> read_observed(std::string_view line,
                                                            Capabilities capabilities,
                                                            const PlannedCase& planned,
                                                            const RowTraffic& rows);
[[nodiscard]] Answer<Script> read_script(std::string_view line);

}  // namespace shardsim::sim::targets
