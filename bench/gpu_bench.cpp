// The bandwidth of a whole step and of each GPU kernel beside a device-to-device copy's, and its
// result beside the CPU's. A time is that of the whole call, with its checks, its sort and its
// waits for the host.

#include <fmt/core.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <regex>
#include <string_view>

#include "gpu/exchange_workloads.h"
#include "gpu/id_workloads.h"
#include "gpu/lookup_workloads.h"
#include "gpu/step_workloads.h"
#include "shardsim/backend/backend.h"

namespace shardsim::gpu_bench {
namespace {

constexpr const char* kBenchUsage =
    R"(Usage: gpu_bench [--device cuda|cuda-emu] [--only REGEX] [--describe] [--json]

  --device NAME  cuda-emu runs tiny sizes to exercise this program; its figures are no GPU's
  --only REGEX   Measure the copy, and what has a match in its name
  --describe     Name the GPU, and measure nothing
  --json         Print one JSON document; the table then goes to standard error

Example: gpu_bench --only backward --json > results.json

Exit status: 0 all results are the CPU's, 1 one is not, 2 bad input, 3 no GPU.
)";

// A table takes 128 MiB, and a call reads ten times an H100's second-level cache.
constexpr Sizes kGpuSizes{.tables = 8,
                          .rows = 1 << 18,
                          .bags = 8192,
                          .calls = 20,
                          .published_rows = 1'677'721,
                          .published_ids = 104'857};
constexpr Sizes kEmulatedSizes{
    .tables = 2, .rows = 64, .bags = 4, .calls = 1, .published_rows = 50, .published_ids = 9};

struct BenchOptions {
  sim::ComputeDevice device = sim::ComputeDevice::Cuda;
  std::string only;
  bool describe = false;
};

struct Measurement {
  std::int64_t bytes = 0;
  double seconds = 0;
  std::int64_t wrong = 0;
  std::string embedding_bag;

  [[nodiscard]] double gigabytes_per_second() const {
    return static_cast<double>(bytes) / seconds / 1e9;
  }
};

/// The second call sees the state that the first left.
std::vector<double> result_of_two_calls(const Workload& workload) {
  workload.call();
  workload.call();
  return workload.result();
}

/// The median of five rounds, after one that fills the caches of memory blocks.
double seconds_per_call(const Workload& workload, const Site& site) {
  std::vector<double> rounds;
  for (int round = 0; round < 6; ++round) {
    site.stream.synchronize();
    const auto start = std::chrono::steady_clock::now();
    for (std::int64_t i = 0; i < site.sizes.calls; ++i) workload.call();
    site.stream.synchronize();
    const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
    if (round > 0) rounds.push_back(taken.count() / static_cast<double>(site.sizes.calls));
  }
  std::ranges::sort(rounds);
  return rounds[rounds.size() / 2];
}

Measurement measure_workload(const NamedWorkload& named, Device& gpu, const Parts& parts,
                             Sizes sizes) {
  const auto cpu_stream = make_cpu_device()->create_stream("reference");
  const Parts cpu_parts;
  const std::vector<double> expected =
      result_of_two_calls(named.make({*cpu_stream, cpu_parts, sizes}));

  const auto stream = gpu.create_stream("bench");
  const Site site{*stream, parts, sizes};
  const Workload workload = named.make(site);
  const std::vector<double> actual = result_of_two_calls(workload);
  SHARDSIM_ASSERT(!expected.empty() && actual.size() == expected.size());
  std::int64_t wrong = 0;
  for (std::size_t i = 0; i < actual.size(); ++i) wrong += actual[i] == expected[i] ? 0 : 1;
  return {workload.bytes, seconds_per_call(workload, site), wrong, workload.embedding_bag};
}

std::vector<NamedWorkload> workloads_named(const std::string& text) {
  std::vector<NamedWorkload> workloads;
  add_step_workloads(workloads);
  add_lookup_workloads(workloads);
  add_exchange_workloads(workloads);
  add_id_workloads(workloads);
  std::erase_if(workloads, [&](const NamedWorkload& own) {
    return !std::regex_search(own.name, std::regex(text));
  });
  if (workloads.empty()) {
    throw InputError(fmt::format("no kernel has \"{}\" in its name", text), "leave out --only");
  }
  workloads.insert(workloads.begin(), {"device-to-device copy", copy_workload});
  return workloads;
}

int run_bench(const BenchOptions& options, bool json) {
  const std::vector<NamedWorkload> workloads = workloads_named(options.only);
  sim::require_device(options.device);
  const bool is_real = options.device == sim::ComputeDevice::Cuda;
  const std::shared_ptr<Gpu> gpu = sim::open_gpu(options.device, 0);
  const std::string machine =
      is_real ? fmt::format("{} x {}", cuda_gpu_count(), gpu->name()) : "the emulator, NOT a GPU";
  const Sizes sizes = is_real ? kGpuSizes : kEmulatedSizes;
  const Parts parts = sim::parts_of(options.device);
  const std::unique_ptr<Device> device = make_gpu_device(gpu);

  std::FILE* table = json ? stderr : stdout;
  fmt::print(table, "{}\n", machine);
  std::string members;
  bool ok = true;
  if (!options.describe) {
    fmt::print(table, "Unless named: {} tables of {} x {} in fp32, each with {} bags of {} ids\n",
               sizes.tables, sizes.rows, Sizes::kWidth, sizes.bags, Sizes::kBagLength);
    fmt::print(
        table,
        "Published shape: 10 such tables of {} rows, each with {} unpooled ids of a power law\n",
        sizes.published_rows, sizes.published_ids);
    fmt::print(table, "{:<42}{:>10}{:>10}{:>10}{:>9}{:>7}\n", "kernel", "MB", "us", "GB/s",
               "of copy", "wrong");
    double copy_rate = 0;
    for (const NamedWorkload& workload : workloads) {
      const Measurement own = measure_workload(workload, *device, parts, sizes);
      const double rate = own.gigabytes_per_second();
      if (members.empty()) copy_rate = rate;
      ok &= own.wrong == 0;
      fmt::print(table, "{:<42}{:>10.4g}{:>10.1f}{:>10.4g}{:>8.0f}%{:>7}\n", workload.name,
                 static_cast<double>(own.bytes) / 1e6, own.seconds * 1e6, rate,
                 100 * rate / copy_rate, own.wrong);
      std::fflush(table);
      members += fmt::format(
          R"({}{{"name":"{}","bytes":{},"seconds":{},"of_copy":{},"wrong":{},"embedding_bag":{}}})",
          members.empty() ? "" : ",\n", workload.name, own.bytes, own.seconds, rate / copy_rate,
          own.wrong, own.embedding_bag);
    }
  }
  if (json) {
    fmt::print(R"({{"format":1,"ok":{},"device":"{}","machine":"{}","calls":{},"kernels":[{}]}})"
               "\n",
               ok, sim::name_of_device(options.device), machine, sizes.calls, members);
  }
  return ok ? 0 : 1;
}

BenchOptions parse_bench_options(const std::vector<std::string_view>& words) {
  BenchOptions options;
  for (std::size_t i = 0; i < words.size(); ++i) {
    const bool has_value = i + 1 < words.size();
    if (words[i] == "--device" && has_value) {
      options.device = sim::compute_device_named(words[++i]);
    } else if (words[i] == "--only" && has_value) {
      options.only = words[++i];
    } else if (words[i] == "--describe") {
      options.describe = true;
    } else if (words[i] != "--json") {
      throw InputError(fmt::format("{} is no flag, or lacks its value", words[i]), "see --help");
    }
  }
  if (options.device == sim::ComputeDevice::Cpu) {
    throw InputError("the CPU is not measured here", "run kernels_bench");
  }
  return options;
}

}  // namespace
}  // namespace shardsim::gpu_bench

int main(int count, char** arguments) {
  using namespace shardsim;
  const std::vector<std::string_view> words(arguments + 1, arguments + count);
  const bool json = std::ranges::count(words, "--json") > 0;
  const auto fail = [&](const std::exception& error, const char* kind, int status) {
    std::fprintf(stderr, "gpu_bench: %s\n", error.what());
    if (json) std::printf("{\"format\":1,\"ok\":false,\"error\":{\"kind\":\"%s\"}}\n", kind);
    return status;
  };
  if (std::ranges::count(words, "--help") > 0) {
    std::fputs(gpu_bench::kBenchUsage, stdout);
    return 0;
  }
  try {
    return gpu_bench::run_bench(gpu_bench::parse_bench_options(words), json);
  } catch (const InputError& error) {
    return fail(error, "input", 2);
  } catch (const EnvironmentError& error) {
    return fail(error, "environment", 3);
  } catch (const std::exception& error) {
    return fail(error, "internal", 1);
  }
}
