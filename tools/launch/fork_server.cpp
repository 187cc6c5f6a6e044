#include "tools/launch/fork_server.h"

#include <fmt/core.h>
#include <fmt/format.h>

#include <algorithm>

#include "shardsim/checks/runtime_checks.h"
#include "shardsim/core/error.h"
#include "shardsim/core/text.h"
#include "shardsim/os/interruption.h"
#include "shardsim/os/machine_limits.h"
#include "shardsim/runtime/process/job.h"
#include "tools/cli/target_flags.h"

namespace shardsim::cli {
namespace {

constexpr std::size_t kMostAnswerBytes = std::size_t{1} << 30U;
constexpr std::chrono::minutes kServerPatience{10};
// The pages of the shared interpreter that a fork copies by using them.
constexpr std::int64_t kLeastRankBytes = std::int64_t{24} << 20U;
constexpr std::int64_t kLeastSpareBytes = std::int64_t{256} << 20U;
constexpr std::int64_t kMostOutputBytes = std::int64_t{256} << 20U;
// What torch.cuda.device_count() tells a script that starts a rank for each GPU.
constexpr std::int32_t kDevicesOfSpawner = 2;
constexpr const char* kMemoryAdvice = "Use fewer ranks or smaller sizes, or a larger machine.";

/// Ends one run without an answer.
struct OverLimit : std::runtime_error {
  OverLimit(std::string its_kind, const std::string& message)
      : std::runtime_error(message), kind(std::move(its_kind)) {}

  std::string kind;
};

void require_within_limits(const Json& usage, std::int64_t rank_count, const MemoryRoom& room) {
  const std::int64_t held =
      usage.at("memory_bytes").get<std::int64_t>() + rank_count * kLeastRankBytes;
  if (held > room.bytes || memory_room().bytes < std::min(kLeastSpareBytes, room.bytes / 16)) {
    throw OverLimit("memory",
                    fmt::format("the ranks took {} of the {} that {} leaves. {}", as_bytes(held),
                                as_bytes(room.bytes), room.bound, kMemoryAdvice));
  }
  if (usage.at("output_bytes") > kMostOutputBytes) {
    throw OverLimit("output", fmt::format("the ranks printed more than {}. Have them print less.",
                                          as_bytes(kMostOutputBytes)));
  }
}

std::vector<std::string> server_command(std::uint64_t seed) {
  std::vector<std::string> command = python_command("shardsim.torch");
  constexpr std::uint64_t kHashSeedCount = std::uint64_t{1} << 32U;
  // A fork can use neither its parent's GPU nor its threads, and compiling would take each minutes.
  command.insert(
      command.begin() + 1,
      {"CUDA_VISIBLE_DEVICES=", "OMP_NUM_THREADS=1", "MKL_NUM_THREADS=1", "TORCHDYNAMO_DISABLE=1",
       "PYTHONUNBUFFERED=1", fmt::format("PYTHONHASHSEED={}", seed % kHashSeedCount)});
  return command;
}

}  // namespace

ForkServer::ForkServer(UserProgram program) : program_(std::move(program)) {
  Json request = {{"type", "load"},
                  {"script", program_.script},
                  {"is_module", program_.is_module},
                  {"arguments", program_.arguments},
                  {"spawns", program_.spawns},
                  {"plan_for", program_.plan_for},
                  {"seed", program_.seed},
                  {"timeout", program_.timeout_seconds},
                  {"gpus_per_host", program_.ranks_per_host.value_or(0)},
                  {"left_out", Json::array()}};
  for (;;) {
    process_.emplace(server_command(program_.seed), "");
    const Json answer = ask(request);
    if (answer.contains("left_out")) {
      request["left_out"].push_back(answer.at("left_out"));
      continue;
    }
    torch_version_ = answer.at("torch");
    reads_a_clock_ = answer.at("reads_a_clock");
    return;
  }
}

Json ForkServer::ask(const Json& request) {
  const sim::targets::Exchange exchange =
      process_->ask(json_line(request), kMostAnswerBytes, kServerPatience);
  if (exchange.response != sim::targets::Response::Line) {
    throw EnvironmentError(
        "the Python that forks the ranks " + exchange.text +
        "\nSet SHARDSIM_PYTHON to the Python that you train with. It must be 3.11 or later, and "
        "have torch: `pip install torch`.");
  }
  Json answer = Json::parse(exchange.text);
  if (answer.value("type", "") != "error") return answer;
  const std::string cause = answer.at("cause");
  const std::string remedy = answer.at("remedy");
  if (answer.at("kind") == "input") throw InputError(cause, remedy);
  throw EnvironmentError(cause + "\n" + remedy);
}

LaunchedRun ForkServer::run(std::int32_t world_size, std::uint64_t schedule_seed,
                            bool records_timeline, const std::function<void()>& heartbeat) {
  if (program_.spawns) world_size = 0;
  const std::int32_t per_host =
      program_.ranks_per_host.value_or(program_.spawns ? kDevicesOfSpawner : world_size);
  const MemoryRoom room = memory_room();
  sim::runtime::Listener listener;
  const SignalHold hold;
  sim::runtime::JobOptions options{
      .pids = ask({{"type", "start"},
                   {"address", listener.address()},
                   {"world_size", world_size},
                   {"device_count", program_.spawns ? per_host : std::min(per_host, world_size)}})
                  .at("pids"),
      .spawns = program_.spawns,
      .schedule_seed = schedule_seed,
      .record_timeline = records_timeline,
      .timeout_seconds = static_cast<double>(program_.timeout_seconds),
      .ask_parent = [&](const Json& request) { return ask(request); },
      .heartbeat =
          [&](const std::vector<pid_t>& pids) {
            heartbeat();
            require_within_limits(ask({{"type", "usage"}, {"pids", pids}}), count_of(pids), room);
          }};
  sim::runtime::JobReport job;
  try {
    job = sim::runtime::run_job(listener, options);
  } catch (const OverLimit& limit) {
    job.unanswered = {limit.kind, limit.what()};
    job.runtime.stopped = true;
  } catch (...) {
    process_.reset();  // It ends the ranks, before a signal that was put off ends us.
    throw;
  }
  if (program_.spawns || job.pids.empty()) {
    job.pids.resize(std::max<std::size_t>(job.pids.size(), 1));
    if (std::ranges::count(job.pids[0], options.pids[0]) == 0)
      job.pids[0].push_back(options.pids[0]);
  }
  sim::RunResult result{.world_size = program_.spawns ? std::max(job.world_size, 1) : world_size,
                        .seed = program_.seed,
                        .schedule_seed = schedule_seed,
                        .schedule_fingerprint = job.runtime.schedule_fingerprint,
                        .backend = "torch " + torch_version_,
                        .device = "cpu",
                        .verdict = sim::checks::judge_job(job)};
  const Json stopped = ask({{"type", "stop"}, {"pids", job.pids}});
  for (const Json& output : stopped.at("outputs")) {
    result.outputs.push_back({output.at("stdout"), output.at("stderr")});
  }
  result.captured.timeline = std::move(job.runtime.timeline);
  result.ok = result.verdict.findings.empty() && result.verdict.unchecked.empty();
  for (const auto& [module, parts] : job.verified) {
    if (result.ok) result.verified.push_back(fmt::format("{}: {}", module, fmt::join(parts, ", ")));
  }
  return {std::move(result), std::move(job.records)};
}

void require_memory_for_processes(std::int32_t world_size) {
  const MemoryRoom room = memory_room();
  const std::int64_t need = world_size * kLeastRankBytes;
  if (need <= room.bytes) return;
  throw EnvironmentError(fmt::format(
      "{} need at least {}, as each is a process, but {} leaves {}\n{} At most {} can fit.",
      counted(world_size, "rank"), as_bytes(need), room.bound, as_bytes(room.bytes), kMemoryAdvice,
      std::max<std::int64_t>(room.bytes, 0) / kLeastRankBytes));
}

}  // namespace shardsim::cli
