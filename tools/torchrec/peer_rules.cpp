#include "tools/torchrec/peer_rules.h"

#include <fmt/core.h>

#include <algorithm>
#include <set>
#include <utility>

#include "shardsim/core/names.h"
#include "shardsim/core/text.h"
#include "tools/torchrec/torchrec_rules.h"

namespace shardsim::sim::targets {
namespace {

constexpr Peer kPeers[] = {{"torchrec"}, {"torchrec-gpu", true}};

constexpr std::size_t kMostTablesNamed = 10;

constexpr std::string_view kPinThePlan =
    " The types are those that TorchRec's planner may choose. To pin the plan, give sharding_type "
    "or sharding_types here and the same ParameterConstraints to the planner, or import your job's "
    "plan with shardsim.from_torchrec.";

/// "a", "a or b", "a, b or c".
std::string in_prose(std::vector<std::string> items, std::string_view conjunction) {
  const std::string last = items.back();
  items.pop_back();
  return items.empty() ? last : fmt::format("{} {} {}", joined(items, ", "), conjunction, last);
}

std::string types_in_prose(const TypeSet& types) {
  const auto names = names_of<ShardingType>();
  std::vector<std::string> listed;
  for (std::size_t type = 0; type < names.size(); ++type) {
    if (types[type]) listed.emplace_back(names[type]);
  }
  return in_prose(std::move(listed), "or");
}

/// `tables "a" and "b" (as row_wise), "c" and 7 more`. Types are given for tables that name none.
std::string tables_in_prose(const TorchRecJob& job, const std::vector<TypedTable>& tables) {
  const std::size_t named_count = std::min(tables.size(), kMostTablesNamed);
  const auto types_at = [&](std::size_t i) {
    return i < named_count && job.is_open(tables[i].index) ? tables[i].types : TypeSet();
  };
  std::vector<std::string> items;
  std::vector<std::string> alike;
  for (std::size_t i = 0; i < named_count; ++i) {
    alike.push_back(fmt::format("{:?}", job.planned.config.tables[tables[i].index].name));
    const TypeSet types = types_at(i);
    if (types.any() && types == types_at(i + 1)) continue;
    items.push_back(in_prose(std::exchange(alike, {}), "and"));
    if (types.any()) items.back() += fmt::format(" (as {})", types_in_prose(types));
  }
  if (named_count < tables.size()) {
    items.push_back(fmt::format("{} more", tables.size() - named_count));
  }
  return (tables.size() == 1 ? "table " : "tables ") + in_prose(std::move(items), "and");
}

/// Where a rule holds for one table.
struct RuleMatch {
  TypeSet types;
  std::vector<TypedTable> others;  ///< Under the first of the types.
  FirstStep step;
  bool lacks_batches = false;  ///< It may hold, depending on batches that were not drawn.
};

RuleMatch match_rule(const PeerRule& rule, const std::vector<JobTable>& candidates) {
  RuleMatch match;
  for (const JobTable& table : candidates) {
    if (!rule.holds(table)) continue;
    std::vector<TypedTable> others;
    if (rule.others != nullptr) {
      others = rule.others(table);
      if (others.empty()) continue;
    }
    const bool reads_ids = rule.step_by_ids != nullptr;
    if (const auto step_of = reads_ids ? rule.step_by_ids : rule.step_by_sizes) {
      match.lacks_batches =
          !(reads_ids ? table.job.batches.knows_ids : table.job.batches.knows_sizes);
      const FirstStep step = step_of(table);
      if (!step && !match.lacks_batches) continue;
      if (!match.step) match.step = step;
    }
    if (match.types.none()) match.others = std::move(others);
    match.types |= type_set(table.plan.sharding_type);
  }
  return match;
}

std::vector<JobTable> candidates_of(const TorchRecJob& job, std::size_t index,
                                    const std::vector<TablePlan>& plans) {
  std::vector<JobTable> candidates;
  candidates.reserve(plans.size());
  for (const TablePlan& plan : plans) candidates.emplace_back(job, index, plan);
  return candidates;
}

/// Calls `report(rule, pool)` for each fault of each pool.
template <typename Report>
void match_pools(const Scenario& scenario, const Report& report) {
  const World world = world_of(scenario);
  for (const PoolConfig& pool : scenario.pools) {
    const bool spans_world = pool.sharding_type == PoolSharding::RowWise;
    for (const PeerRule& rule : torchrec_faults()) {
      if (rule.holds_for_pool == nullptr) continue;
      if (rule.holds_for_pool(pool, spans_world ? world.size : world.local_size))
        report(rule, pool);
    }
  }
}

/// Judges each world of a scenario in turn. What an earlier world has shown is not repeated.
class PeerJudge {
 public:
  PeerJudge(const Peer& peer, Verdict& verdict) : peer_(peer), verdict_(verdict) {}

  void judge(const TorchRecJob& job) {
    job_ = &job;
    match_pools(job.planned.scenario, [&](const PeerRule& rule, const PoolConfig& pool) {
      add_finding(rule, fmt::format("pool {:?}", pool.name), rule.reason, "", {.table = pool.name});
    });
    for (const Unconfirmed& each : unconfirmed_in(job.planned)) note_unconfirmed(each);
    for (std::size_t index = 0; index < job.planned.config.tables.size(); ++index) {
      judge_table(index);
    }
    for (const Question& question : std::exchange(questions_, {})) add_unchecked(question);
  }

  void note_unconfirmed(const Unconfirmed& what, std::optional<TypedTable> table = std::nullopt,
                        bool depends_on_type = false) {
    const std::string name = table ? job_->planned.config.tables[table->index].name : "";
    if (!reported_.emplace(what.id + what.reason, name).second) return;
    auto question = std::ranges::find_if(questions_, [&](const Question& each) {
      return each.what.id == what.id && each.what.reason == what.reason;
    });
    if (question == questions_.end()) question = questions_.insert(question, Question{what});
    if (!table) return;
    question->tables.push_back({table->index, depends_on_type ? table->types : TypeSet()});
    question->depends_on_type = question->depends_on_type || depends_on_type;
  }

  [[nodiscard]] CheckResult check() const {
    CheckResult result{std::string(kPeerCheck), CheckStatus::Pass, compared_};
    if (has_finding_) {
      result.status = CheckStatus::Fail;
    } else if (!unchecked_ids_.empty()) {
      result = {.name = result.name,
                .reason = fmt::format("not confirmed on {}: {}", kTorchRecTitle,
                                      joined(unchecked_ids_, ", "))};
    }
    return result;
  }

 private:
  /// One unchecked entry, for all the tables that it is about.
  struct Question {
    Unconfirmed what;
    std::vector<TypedTable> tables;
    bool depends_on_type = false;
  };

  void judge_table(std::size_t index) {
    const std::vector<TablePlan> plans = job_->plans_of(index);
    const std::vector<JobTable> candidates = candidates_of(*job_, index, plans);
    for (const std::span<const PeerRule> rules : {torchrec_faults(), unconfirmed_combinations()}) {
      for (const PeerRule& rule : rules) {
        if (rule.holds == nullptr) continue;
        if (rule.effect != Effect::Unchecked) compared_ += count_of(candidates);
        const RuleMatch match = match_rule(rule, candidates);
        if (match.types.any()) report(rule, index, match, match.types.count() < plans.size());
      }
    }
    for (const JobTable& table : candidates) {
      for (const Unconfirmed& each : unconfirmed_in(table))
        note_unconfirmed(each, TypedTable{index});
    }
  }

  void report(const PeerRule& rule, std::size_t index, const RuleMatch& match,
              bool depends_on_type) {
    std::optional<TypedTable> table;
    if (!rule.is_about_job) table = TypedTable{index, match.types};
    const auto leave_unchecked = [&](std::string reason, std::string_view advice) {
      note_unconfirmed({std::string(rule.id), std::move(reason), advice}, table, depends_on_type);
    };
    if (match.lacks_batches) {
      return leave_unchecked("this rule depends on batches that it was not shown.",
                             "To find out, run without --metadata-only and --load.");
    }
    if (rule.effect == Effect::Unchecked) {
      return leave_unchecked(std::string(rule.reason), rule.advice);
    }
    if (rule.is_cpu_only && peer_.on_gpu) {
      return leave_unchecked(
          "this goes wrong on the CPU. A GPU runs other code, which was never tried.",
          "To find out, run --target torchrec on a machine with GPUs.");
    }
    const bool others_are_open = std::ranges::any_of(
        match.others, [&](const TypedTable& other) { return job_->is_open(other.index); });
    const std::string others = match.others.empty() ? "" : tables_in_prose(*job_, match.others);
    std::string remark = depends_on_type || others_are_open ? std::string(kPinThePlan) : "";
    if (rule.is_cpu_only) remark += " For a job on GPUs, use --as torchrec-gpu.";
    add_finding(rule, table ? tables_in_prose(*job_, {*table}) : "the job",
                fmt::format(fmt::runtime(rule.reason), others), remark,
                {.step = match.step.value_or(-1),
                 .table = table ? job_->planned.config.tables[index].name : ""});
  }

  [[nodiscard]] std::string world_in_prose() const {
    if (job_->saver == nullptr) return "";
    return ", resumed on " + counted(job_->planned.scenario.world_size, "rank");
  }

  void add_finding(const PeerRule& rule, const std::string& about, std::string_view reason,
                   std::string_view remark, Finding finding) {
    if (!reported_.emplace(rule.id, finding.table).second) return;
    finding.check = kPeerCheck;
    finding.kind = rule.id;
    finding.message =
        fmt::format("{}{}{}: {} {} ({}): {} Workaround: {}{}", about, world_in_prose(),
                    finding.step < 0 ? "" : fmt::format(", step {}", finding.step), kTorchRecTitle,
                    rule.effect == Effect::Fails ? "fails on this" : "answers wrongly", rule.id,
                    reason, rule.advice, remark);
    verdict_.findings.push_back(std::move(finding));
    has_finding_ = true;
  }

  void add_unchecked(const Question& question) {
    const auto& [what, tables, depends_on_type] = question;
    verdict_.unchecked.push_back(
        {what.id,
         fmt::format("{}{}: not confirmed on {} ({}): {} {}{}",
                     tables.empty() ? "the job" : tables_in_prose(*job_, tables), world_in_prose(),
                     kTorchRecTitle, what.id, what.reason, what.advice,
                     depends_on_type ? kPinThePlan : ""),
         tables.empty() ? "" : job_->planned.config.tables[tables.front().index].name});
    if (std::ranges::count(unchecked_ids_, what.id) == 0) unchecked_ids_.push_back(what.id);
  }

  const Peer& peer_;
  Verdict& verdict_;
  const TorchRecJob* job_ = nullptr;
  std::set<std::pair<std::string, std::string>> reported_;  ///< What, and of which table.
  std::vector<Question> questions_;
  std::vector<std::string> unchecked_ids_;
  std::int64_t compared_ = 0;
  bool has_finding_ = false;
};

/// Requires a scenario with a checkpoint.
LoaderPosition position_at_checkpoint(const Scenario& scenario) {
  LoaderPosition position{.step = scenario.checkpoint->after_step + 1};
  for (Rank rank = 0; rank < scenario.world_size; ++rank) {
    position.sample += position.step * batch_size_of(scenario, rank);
  }
  return position;
}

}  // namespace

const Peer& torchrec() { return kPeers[0]; }

std::vector<std::string> peer_names() {
  std::vector<std::string> names;
  for (const Peer& peer : kPeers) names.emplace_back(peer.name);
  return names;
}

const Peer& peer_named(std::string_view name) {
  const Peer* peer = std::ranges::find(kPeers, name, &Peer::name);
  SHARDSIM_ASSERT(peer != std::end(kPeers));
  return *peer;
}

void add_peer_verdict(const Peer& peer, const Scenario& scenario, const RunOptions& options,
                      RunResult& result) {
  PeerJudge judge(peer, result.verdict);
  // A loaded run goes on from a sample that the checkpoint names.
  const bool may_draw = !options.metadata_only && !options.checkpoint.load;
  if (options.checkpoint.load) judge.note_unconfirmed(unconfirmed_checkpoint());

  const std::int64_t step_count =
      scenario.checkpoint ? scenario.checkpoint->after_step + 1 : step_count_of(scenario);
  const TorchRecJob first(scenario, TypeChooser::TorchRec,
                          batch_facts_of(scenario, {}, step_count, may_draw));
  judge.judge(first);
  if (scenario.checkpoint) {
    const Scenario resumed = resumed_scenario(scenario);
    BatchFacts facts =
        batch_facts_of(resumed, position_at_checkpoint(scenario), step_count_of(resumed), may_draw);
    judge.judge(TorchRecJob(resumed, TypeChooser::TorchRec, std::move(facts), &first));
  }

  const CheckResult check = judge.check();
  result.verdict.checks.push_back(check);
  result.ok = result.ok && check.status != CheckStatus::Fail;
  result.verdict.not_covered.push_back(
      {"confirmed-on-cpu",
       fmt::format(
           "{}: {} was confirmed on the CPU only, with small tables and few ranks",
           peer.on_gpu ? "FBGEMM's CUDA kernels, NCCL, and unknown faults" : "unknown faults",
           kTorchRecTitle)});
}

std::optional<std::string> fault_on_target(const Peer& peer, const Scenario& scenario) {
  std::optional<std::string> fault;
  match_pools(scenario, [&](const PeerRule& rule, const PoolConfig&) { fault = rule.id; });
  if (fault) return fault;
  const TorchRecJob job(scenario, TypeChooser::Shardsim,
                        batch_facts_of(scenario, {}, step_count_of(scenario), true));
  for (std::size_t index = 0; index < job.planned.config.tables.size(); ++index) {
    const std::vector<TablePlan> plans = job.plans_of(index);
    const std::vector<JobTable> candidates = candidates_of(job, index, plans);
    for (const PeerRule& rule : torchrec_faults()) {
      if (rule.holds == nullptr || rule.spares_target || (rule.is_cpu_only && peer.on_gpu))
        continue;
      if (match_rule(rule, candidates).types.any()) return std::string(rule.id);
    }
  }
  return std::nullopt;
}

}  // namespace shardsim::sim::targets
