// The analyzer: its speed on Parquet against Arrow alone, its time and memory against the size of
// the data, and batched against per-item writing. It writes to the system's temporary folder.
#include <arrow/api.h>
#include <arrow/io/file.h>
#include <benchmark/benchmark.h>
#include <parquet/arrow/reader.h>
#include <parquet/arrow/writer.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <ctime>
#include <filesystem>
#include <fstream>
#include <map>
#include <string>

#include "child_cost.h"
#include "shardsim/data/analyzer/indexed_builder.h"
#include "tools/analyze/analysis_run.h"
#include "tools/analyze/analysis_samples.h"

namespace shardsim::analysis {
namespace {

struct BenchFolder {
  std::string path;

  explicit BenchFolder(const std::string& name = "run")
      : path(std::filesystem::temp_directory_path() /
             ("shardsim-analyzer-bench-" + name + "-" + std::to_string(::getpid()))) {
    std::filesystem::create_directory(path);
  }
  ~BenchFolder() {
    std::error_code ignored;
    std::filesystem::remove_all(path, ignored);
  }
};

// A million items of one element, as a per-sample metric has, with the index and the syncs.
void write_items(benchmark::State& state) {
  constexpr std::int64_t kItemCount = std::int64_t{1} << 20;
  static double per_item_seconds = 0;
  const BenchFolder folder;
  const std::vector<std::int64_t> ones(state.range(0), 1);
  const std::clock_t start = std::clock();
  for ([[maybe_unused]] auto iteration : state) {
    StagedFiles staged({.directory = folder.path});
    IndexedDatasetBuilder builder(staged, "items", IntegerType::U16);
    for (std::int64_t done = 0; done < kItemCount; done += count_of(ones)) {
      ones.size() == 1 ? builder.add_item(ones) : builder.add_items(ones, ones);
    }
    builder.finalize();
    staged.commit();
  }
  const double seconds = static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC;
  if (ones.size() == 1) per_item_seconds = seconds;
  if (per_item_seconds > 0) state.counters["x_per_item"] = per_item_seconds / seconds;
}

BENCHMARK(write_items)
    ->ArgName("items_per_call")
    ->Arg(1)
    ->Arg(64)
    ->Arg(65536)
    ->Iterations(3)
    ->Unit(benchmark::kMillisecond);

// Users take turns, so that grouping has to sort. There are twenty rows a user.
void write_ratings(const std::string& path, std::int64_t row_count, std::int64_t id_count) {
  std::ofstream file(path);
  file << "userId,movieId,rating\n";
  for (std::int64_t row = 0; row < row_count; ++row) {
    const Random random = Random(1).at(row);
    file << random.at(0).below(row_count / 20) << ',' << random.at(1).below(id_count) << ",4\n";
  }
}

/// What the command does between its flags and its report. Returns the number of ids.
std::optional<double> analyze_input(const sim::AnalysisInput& input, const std::string& folder,
                                    const std::vector<Metric>& metrics, sim::AnalysisRanks ranks) {
  const Workspace workspace{.directory = folder + "/out"};
  const sim::AnalysisSamples samples = sim::open_analysis_samples(
      input, ranks.world_size > 1 ? std::optional(Worker{0, ranks.world_size}) : std::nullopt,
      workspace);
  const Profile profile = sim::analyze_on_ranks(
      {.samples = samples.source.get(), .metrics = metrics, .workspace = workspace}, ranks);
  double id_count = 0;
  for (const FeatureProfile& feature : profile.features) {
    id_count += static_cast<double>(feature.id_count);
  }
  return id_count;
}

// All three metrics on two simulated ranks. Ratios are to the first run of the same name.
void scale(benchmark::State& state, const std::string& group_by, bool through_files) {
  static std::map<std::pair<std::string, bool>, bench::ChildCost> first_costs;
  const BenchFolder folder;
  write_ratings(folder.path + "/ratings.csv", state.range(0), state.range(1));
  bench::ChildCost cost;
  for ([[maybe_unused]] auto iteration : state) {
    cost = bench::measure_in_child([&] {
      return analyze_input(
          {.paths = {folder.path + "/ratings.csv"}, .features = {"movie"}, .group_by = group_by},
          folder.path, {Metric::Seqlen, Metric::IdRarity, Metric::IdFrequency},
          {.world_size = 2, .through_files = through_files});
    });
    state.SetIterationTime(cost.seconds);
  }
  if (!cost.answer) return state.SkipWithError("the analysis failed");
  const bench::ChildCost& first =
      first_costs.try_emplace({group_by, through_files}, cost).first->second;
  state.counters["peak_MiB"] = cost.peak_mib;
  state.counters["x_time"] = cost.seconds / first.seconds;
  state.counters["x_memory"] = cost.peak_mib / first.peak_mib;
}

void tenfold(benchmark::internal::Benchmark* runs) {
  runs->ArgNames({"rows", "ids"})->Args({1'000'000, 50'000})->Args({10'000'000, 50'000});
  runs->Iterations(1)->UseManualTime()->Unit(benchmark::kMillisecond);
}

BENCHMARK_CAPTURE(scale, by_row, "", false)->Apply(tenfold)->Args({1'000'000, 500'000});
BENCHMARK_CAPTURE(scale, by_user, "user", false)->Apply(tenfold);
BENCHMARK_CAPTURE(scale, by_row_through_files, "", true)->Apply(tenfold);

struct ClickColumn {
  const char* name;
  std::int64_t distinct_count;
  bool is_hashed;             ///< Its ids are spread over 64 bits, and not numbered from 0.
  std::int64_t longest_list;  ///< 0 for one id a row.
};

constexpr ClickColumn kClickColumns[] = {
    {"user", 200'000, true, 0},     {"item", 100'000, true, 0}, {"shop", 10'000, false, 0},
    {"category", 1'000, false, 0},  {"city", 300, false, 0},    {"device", 5, false, 0},
    {"history", 100'000, true, 20}, {"tags", 2'000, false, 6}};

// The k-th commonest id has a share near 1 / k, as in Zipf's law.
std::shared_ptr<arrow::Array> click_column(const ClickColumn& column, Random random, Range rows) {
  const auto ids = std::make_shared<arrow::Int64Builder>();
  arrow::ListBuilder lists(arrow::default_memory_pool(), ids);
  for (std::int64_t row = rows.begin; row < rows.end; ++row) {
    const Random bag = random.at(row);
    PARQUET_THROW_NOT_OK(lists.Append());
    const std::int64_t length = column.longest_list == 0 ? 1 : bag.below(column.longest_list + 1);
    for (std::int64_t i = 0; i < length; ++i) {
      const double fraction = std::ldexp(static_cast<double>(bag.at(i).bits()), -64);
      const auto id = static_cast<std::int64_t>(std::pow(column.distinct_count + 1, fraction)) - 1;
      PARQUET_THROW_NOT_OK(
          ids->Append(column.is_hashed ? static_cast<std::int64_t>(Random(2).at(id).bits()) : id));
    }
  }
  return (column.longest_list == 0 ? ids->Finish() : lists.Finish()).ValueOrDie();
}

// With the defaults of pyarrow's write_table: Snappy, dictionaries, and row groups of 2^20 rows.
void write_clicks(const std::string& path, std::int64_t row_count) {
  std::unique_ptr<parquet::arrow::FileWriter> writer;
  for (std::int64_t row = 0; row < row_count; row += parquet::DEFAULT_MAX_ROW_GROUP_LENGTH) {
    const Range rows{row, std::min(row + parquet::DEFAULT_MAX_ROW_GROUP_LENGTH, row_count)};
    arrow::FieldVector fields;
    arrow::ArrayVector arrays;
    for (const ClickColumn& column : kClickColumns) {
      arrays.push_back(click_column(column, Random(1).at(arrays.size()), rows));
      fields.push_back(arrow::field(column.name, arrays.back()->type()));
    }
    const auto table = arrow::Table::Make(arrow::schema(fields), arrays);
    if (!writer) {
      writer =
          parquet::arrow::FileWriter::Open(
              *table->schema(), arrow::default_memory_pool(),
              arrow::io::FileOutputStream::Open(path).ValueOrDie(),
              parquet::WriterProperties::Builder().compression(arrow::Compression::SNAPPY)->build())
              .ValueOrDie();
    }
    PARQUET_THROW_NOT_OK(writer->WriteTable(*table));
  }
  if (writer) PARQUET_THROW_NOT_OK(writer->Close());
}

/// Decodes every column on one thread, and only counts the ids.
std::optional<double> read_with_arrow(const std::string& path, std::int64_t batch_rows) {
  parquet::ArrowReaderProperties properties(/*use_threads=*/false);
  properties.set_batch_size(batch_rows);
  properties.set_pre_buffer(false);
  parquet::arrow::FileReaderBuilder builder;
  PARQUET_THROW_NOT_OK(builder.OpenFile(path));
  const auto file = builder.properties(properties)->Build().ValueOrDie();
  const auto batches = file->GetRecordBatchReader().ValueOrDie();
  std::int64_t id_count = 0;
  while (const auto batch = batches->Next().ValueOrDie()) {
    for (const auto& array : batch->columns()) {
      const auto* lists = dynamic_cast<const arrow::ListArray*>(array.get());
      id_count += lists == nullptr ? array->length()
                                   : lists->value_offset(lists->length()) - lists->value_offset(0);
    }
  }
  return static_cast<double>(id_count);
}

/// Written once, and by a child, so that this process stays small for those that are measured.
std::string clicks_file(std::int64_t row_count) {
  static const BenchFolder folder("clicks");
  std::string path = folder.path + "/" + std::to_string(row_count) + ".parquet";
  if (std::filesystem::exists(path)) return path;
  bench::measure_in_child([&] {
    write_clicks(path, row_count);
    return std::optional(0.0);
  });
  return path;
}

void keep_quicker(const bench::ChildCost& cost, bench::ChildCost& best) {
  if (!best.answer || (cost.answer && cost.seconds < best.seconds)) best = cost;
}

// One rank against Arrow on one thread, in turns. Each side gets its best of three rounds, and
// Arrow the better of its default batch and a small one that stays in the cache.
void parquet_clicks(benchmark::State& state, const std::vector<Metric>& metrics) {
  static std::map<std::vector<Metric>, bench::ChildCost> first_costs;
  const std::string path = clicks_file(state.range(0));
  bench::ChildCost ours;
  bench::ChildCost arrows;
  for ([[maybe_unused]] auto iteration : state) {
    for (int round = 0; round < 3; ++round) {
      for (const std::int64_t rows : {parquet::kArrowDefaultBatchSize, std::int64_t{4096}}) {
        keep_quicker(bench::measure_in_child([&] { return read_with_arrow(path, rows); }), arrows);
      }
      const BenchFolder folder;
      keep_quicker(bench::measure_in_child(
                       [&] { return analyze_input({.paths = {path}}, folder.path, metrics, {}); }),
                   ours);
    }
    state.SetIterationTime(ours.seconds);
  }
  if (!ours.answer || ours.answer != arrows.answer) {
    return state.SkipWithError("the two did not read the same number of ids");
  }
  const bench::ChildCost& first = first_costs.try_emplace(metrics, ours).first->second;
  state.counters["arrow_ms"] = 1000 * arrows.seconds;
  state.counters["x_arrow_speed"] = arrows.seconds / ours.seconds;
  state.counters["peak_MiB"] = ours.peak_mib;
  state.counters["x_time"] = ours.seconds / first.seconds;
  state.counters["x_memory"] = ours.peak_mib / first.peak_mib;
}

void tenfold_rows(benchmark::internal::Benchmark* runs) {
  runs->ArgName("rows")->Arg(1'000'000)->Arg(10'000'000);
  runs->Iterations(1)->UseManualTime()->Unit(benchmark::kMillisecond);
}

BENCHMARK_CAPTURE(parquet_clicks, seqlen, {Metric::Seqlen})->Apply(tenfold_rows);
BENCHMARK_CAPTURE(parquet_clicks, id_frequency, {Metric::IdFrequency})->Apply(tenfold_rows);
BENCHMARK_CAPTURE(parquet_clicks, id_rarity, {Metric::IdRarity})->Apply(tenfold_rows);
BENCHMARK_CAPTURE(parquet_clicks, all, {Metric::Seqlen, Metric::IdRarity, Metric::IdFrequency})
    ->Apply(tenfold_rows);

}  // namespace
}  // namespace shardsim::analysis
