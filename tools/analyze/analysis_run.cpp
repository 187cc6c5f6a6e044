#include "tools/analyze/analysis_run.h"

#include <algorithm>
#include <utility>

#include "shardsim/backend/backend.h"
#include "shardsim/checks/runtime_checks.h"
#include "shardsim/runtime/memory_file_system.h"
#include "tools/analyze/analysis_bugs.h"

namespace shardsim::sim {
namespace {

constexpr const char* kAnalysisFolder = "out";

analysis::Job job_of(const AnalysisScenario& scenario, const analysis::SampleSource& samples,
                     const analysis::Workspace& workspace) {
  analysis::Job job{
      .samples = &samples, .num_embeddings = scenario.num_embeddings, .workspace = workspace};
  for (const std::string& name : scenario.metrics) {
    job.metrics.push_back(analysis::metric_named(name));
  }
  if (job.metrics.empty()) throw InputError("metrics is empty", "Name at least one.");
  return job;
}

// An error ends only its own rank, as it would a process, so that what the others do is seen too.
void note_any_error(const std::string& who, AnalysisObservations& seen,
                    const std::function<void()>& action) {
  try {
    action();
  } catch (const std::exception& error) {
    seen.failures.push_back(checks::finding_of({.message = who + ": " + error.what()}));
  }
}

void run_watched_rank(const AnalysisScenario& scenario, analysis::Job job, AnalyzerParts parts,
                      Device& device, AnalysisObservations& seen) {
  const Rank rank = parts.world->rank();
  FileWatch watch(*parts.files, *parts.world, seen.accesses);
  job.workspace.files = &watch;
  job.split = std::move(parts.split);
  job.on_share = [&](Range share) { seen.shares[rank] = share; };
  const std::unique_ptr<Stream> stream = device.create_stream("analysis");
  const std::vector<Rank>& workers = scenario.worker_ranks;
  const auto place = std::ranges::find(workers, rank);
  note_any_error("rank " + std::to_string(rank), seen, [&] {
    if (place != workers.end()) {
      parts.write_part(job, {static_cast<std::int32_t>(place - workers.begin()),
                             static_cast<std::int32_t>(workers.size())});
    } else if (scenario.through_files) {
      parts.analyze_through_files(job, *stream, watch);
    } else if (workers.empty()) {
      static_cast<void>(analysis::analyze(job, *stream, watch));
    }
  });
}

// It starts once every worker has ended, which orders it after them as a barrier would.
void run_watched_merge(analysis::Job job, FileSystem& files, AnalysisObservations& seen) {
  const std::unique_ptr<Communicator> alone = make_single_rank_communicator();
  std::vector<FileAccess> accesses;
  FileWatch watch(files, *alone, accesses);
  job.workspace.files = &watch;
  note_any_error("the merge", seen, [&] { static_cast<void>(analysis::merge_parts(job)); });
  for (FileAccess& access : accesses) {
    access.barriers_entered = access.barriers_passed = 1;
    seen.accesses.push_back(std::move(access));
  }
}

// The top folder is listed too, where no draft may be left.
void collect_results(MemoryFileSystem& files, AnalysisObservations& seen) {
  std::vector<std::string> folders = {""};
  for (const std::string_view metric : analysis::kMetricNames) {
    folders.push_back(std::string(metric) + "/");
  }
  for (const std::string& folder : folders) {
    const std::string path = kAnalysisFolder + ("/" + folder);
    for (const std::string& name : files.list(path.substr(0, path.size() - 1))) {
      seen.files[folder + name] = files.contents(path + name);
    }
  }
}

}  // namespace

analysis::Profile analyze_on_ranks(const analysis::Job& job, const AnalysisRanks& ranks) {
  analysis::Profile profile;
  const Launch launch{
      {.world = {ranks.world_size, ranks.world_size}, .schedule_seed = ranks.schedule_seed}};
  throw_any_failure(backend_of(ranks.job).run(launch, [&](RankContext& rank) {
    Communicator& world = rank.communicator();
    const std::unique_ptr<Stream> stream = rank.device().create_stream("analysis");
    auto own = ranks.through_files ? analysis::analyze_through_files(job, *stream, world)
                                   : analysis::analyze(job, *stream, world);
    if (own) profile = std::move(*own);
  }));
  return profile;
}

AnalysisObservations observe_analysis(const AnalysisScenario& scenario, const std::string& bug,
                                      std::uint64_t schedule_seed) {
  const auto files = std::make_shared<MemoryFileSystem>();
  const analysis::Workspace workspace{
      .files = files.get(), .directory = kAnalysisFolder, .batch_size = scenario.batch_size};
  analysis::SpooledSamples samples(workspace, std::vector<std::string>(scenario.features, "ids"));
  for (const analysis::Bags& bags : samples_of(scenario)) samples.add(bags);
  const analysis::Job job = job_of(scenario, samples, workspace);
  AnalysisObservations seen{.idle_bug = bug};
  const auto parts_for = [&](Communicator* world) {
    AnalyzerParts parts{.world = world, .files = files, .note_run = [&] { seen.idle_bug.clear(); }};
    if (!bug.empty()) inject(bug, parts);
    return parts;
  };
  parts_for(nullptr);  // An unknown bug is bad input, not a rank's failure.

  const RuntimeReport report = simulator().run(
      {{.world = {scenario.world_size, scenario.world_size}, .schedule_seed = schedule_seed}},
      [&](RankContext& rank) {
        run_watched_rank(scenario, job, parts_for(&rank.communicator()), rank.device(), seen);
      });
  if (report.failure) seen.failures.push_back(checks::finding_of(*report.failure));
  if (!scenario.worker_ranks.empty()) run_watched_merge(job, *parts_for(nullptr).files, seen);
  collect_results(*files, seen);
  return seen;
}

}  // namespace shardsim::sim
