#include "shardsim/verify/collection_parity.h"

#include <fmt/core.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <fstream>

#include "shardsim/checks/runtime_checks.h"
#include "shardsim/core/half.h"
#include "shardsim/core/lookup.h"
#include "shardsim/embeddings.h"
#include "shardsim/os/temporary_folder.h"
#include "shardsim/scenario/batches/batch_loader.h"
#include "shardsim/verify/bad_batches.h"
#include "shardsim/verify/own_stages.h"

namespace shardsim::sim {
namespace {

constexpr std::int64_t kMostPretrainedWeights = std::int64_t{1} << 16U;

/// Exact in every precision.
float pretrained_weight(std::int64_t row, std::int64_t column) {
  return static_cast<float>(Random(1).at(row).at(column).below(33) - 16) / 16;
}

/// One whose bag of one id gives that row as it is.
bool gives_rows_plainly(const TableConfig& table) {
  return !table.managed_collision && !table.feature_processor &&
         table.num_embeddings <= kMostPretrainedWeights / table.embedding_dim;
}

/// In a format, precision, byte order and layout that `random` picks. Returns the file's name.
std::string write_pretrained(const TableConfig& table, Random random,
                             const std::filesystem::path& folder) {
  const bool is_npy = random.at(0).below(2) == 0;
  const bool by_column = is_npy && random.at(1).below(2) == 0;
  const bool is_big_endian = is_npy && random.at(2).below(2) == 0;
  const bool is_bf16 = !is_npy && random.at(3).below(4) == 0;
  const std::int64_t size = is_bf16 ? 2 : 2 << random.at(4).below(3);
  const std::int64_t rows = table.num_embeddings;
  const std::int64_t columns = table.embedding_dim;
  std::string bytes;
  const auto append = [&](std::uint64_t bits, std::int64_t count, bool reversed) {
    for (std::int64_t i = 0; i < count; ++i)
      bytes += static_cast<char>(bits >> (8 * (reversed ? count - 1 - i : i)));
  };
  const std::string header =
      is_npy
          ? fmt::format("{{'descr': '{}f{}', 'fortran_order': {}, 'shape': ({}, {}), }}\n",
                        is_big_endian ? '>' : '<', size, by_column ? "True" : "False", rows,
                        columns)
          : fmt::format(
                R"({{"weight": {{"dtype": "{}F{}", "shape": [{}, {}], "data_offsets": [0, {}]}}}})",
                is_bf16 ? "B" : "", 8 * size, rows, columns, rows * columns * size);
  if (is_npy) bytes.assign("\x93NUMPY\x01\x00", 8);
  append(header.size(), is_npy ? 2 : 8, false);
  bytes += header;
  for (std::int64_t i = 0; i < rows * columns; ++i) {
    const float weight = by_column ? pretrained_weight(i % rows, i / rows)
                                   : pretrained_weight(i / columns, i % columns);
    append(size == 8   ? std::bit_cast<std::uint64_t>(double{weight})
           : size == 4 ? std::bit_cast<std::uint32_t>(weight)
           : is_bf16   ? to_bf16(weight)
                       : to_fp16(weight),
           size, is_big_endian);
  }
  const std::string path = folder / (is_npy ? "weights.npy" : "weights.safetensors");
  std::ofstream file(path, std::ios::binary);
  if (!(file << bytes).flush()) throw EnvironmentError("cannot write " + path);
  return path;
}

/// The library's own arithmetic, given as a user's, which takes another way through it. Its SGD
/// doubles the rate, so that it cannot be left out unseen.
OwnParts plain_own_parts(bool has_kernel,
                         const std::shared_ptr<std::atomic<std::int64_t>>& update_count) {
  const auto descend = [update_count](const RowUpdate<float>& row) {
    ++*update_count;
    for (std::size_t i = 0; i < row.weights.size(); ++i)
      row.weights[i] -= 2 * row.config.learning_rate * row.gradient[i];
  };
  return {.kernel = has_kernel ? std::make_shared<BagKernel>() : nullptr,
          .optimizer = {OptimizerType::Sgd, descend}};
}

/// Collective. The bit is in the header of rank 0's first file, which every load reads.
void flip_saved_bit(RankContext& rank, const std::filesystem::path& checkpoint) {
  for (const std::filesystem::path& path : std::filesystem::directory_iterator(checkpoint)) {
    if (rank.communicator().rank() != 0 || !path.string().ends_with("-rank0-part0.safetensors"))
      continue;
    std::fstream file(path, std::ios::in | std::ios::out | std::ios::binary);
    const int byte = file.seekg(10).get();
    file.seekp(10).put(static_cast<char>(byte ^ 1));
  }
  const std::unique_ptr<Stream> stream = rank.device().create_stream("damage");
  rank.communicator().enqueue(*stream, {.kind = CollectiveKind::Barrier, .label = "damage"});
  stream->synchronize();
}

bool are_same_vectors(const Vectors& one, const Vectors& other) {
  const auto is_same = [](float a, float b) { return a == b || (std::isnan(a) && std::isnan(b)); };
  return one.count == other.count && std::ranges::equal(one.values, other.values, is_same);
}

bool is_refused(const auto& call) try {
  call();
  return false;
} catch (const InputError&) {
  return true;
}

class CollectionRun {
 public:
  CollectionRun(const Scenario& scenario, const Record& record, std::vector<StepInputs> steps,
                bool is_on_cpu)
      : scenario_(scenario),
        record_(record),
        config_(embeddings_of(scenario)),
        lookups_(lookups_of(config_.tables)),
        steps_(std::move(steps)),
        folder_(std::filesystem::temp_directory_path(), "shardsim-"),
        options_{.frozen_tables = scenario.collection.value().frozen_tables,
                 .local_world_size = scenario.local_world_size},
        is_on_cpu_(is_on_cpu) {
    const auto plain = std::ranges::find_if(config_.tables, gives_rows_plainly);
    if (plain == config_.tables.end() || config_.qcomms.forward_precision != Precision::Fp32)
      return;
    pretrained_ = &*plain;
    pretrained_path_ = write_pretrained(*plain, Random(scenario.seed), folder_.path());
  }

  void run_rank(RankContext& rank) {
    const Rank own = rank.communicator().rank();
    EmbeddingCollection tables = make(rank, 3);
    // Its tables never train, so it has what a frozen one must give.
    std::optional<EmbeddingCollection> untrained;
    if (!options_.frozen_tables.empty()) untrained = make(rank, 1);
    for (std::size_t step = 0; step < steps_.size(); ++step) {
      const RankInputs& inputs = steps_[step].ranks[own];
      check_refusals(own, tables, step);
      const std::vector<Vectors> outputs =
          tables.forward(without_needless_keys(inputs.features), steps_[step].info.training);
      const std::vector<Vectors> frozen =
          untrained ? untrained->forward(inputs.features, false) : std::vector<Vectors>();
      for (std::size_t i = 0; i < lookups_.size(); ++i) {
        const Vectors& output = outputs.at(tables.index_of(lookups_[i].output_name));
        if (is_frozen(config_.tables[lookups_[i].table])) {
          compare(output, frozen[i], i, own, "frozen, and so what it gave before any training");
        } else {
          compare(output, record_.steps[step].ranks[own][i].output, i, own,
                  fmt::format("that of the verified run in step {}", step));
        }
      }
      if (steps_[step].info.training) train(tables, inputs, 1);
    }
    check_own_stages(rank);
    const std::vector<Vectors> trained =
        untrained ? tables.forward(first_features(own), false) : std::vector<Vectors>();
    check_resuming(rank, tables);
    if (untrained) check_going_back(own, tables, *untrained, trained);
    if (pretrained_ == nullptr) return;
    if (!untrained) return check_pretrained(own, tables);
    tables = make(rank, 1);
    check_pretrained(own, tables);
    check_load(own, tables, "untrained", untrained->forward(first_features(own), false));
  }

  std::int64_t compared = 0;
  std::optional<Finding> finding;

 private:
  [[nodiscard]] bool is_frozen(const TableConfig& table) const {
    return std::ranges::count(options_.frozen_tables, table.name) > 0;
  }

  [[nodiscard]] EmbeddingCollection make(RankContext& rank, float rate_factor,
                                         const OwnParts& parts = {}) const {
    EmbeddingsConfig config = config_;
    for (TableConfig& table : config.tables) {
      table.optimizer.learning_rate *= rate_factor;
      if (parts.optimizer.update && table.optimizer.type == parts.optimizer.replaces)
        table.optimizer.learning_rate /= 2;
      // On a GPU it would otherwise fill every table that fits.
      const std::int64_t most_rows = config.flat_shard_limit_bytes / 4 / table.embedding_dim;
      if (table.storage == RowStorage::Auto && table.num_embeddings > most_rows)
        table.storage = RowStorage::Sparse;
    }
    CollectionOptions options = options_;
    options.parts = parts;
    if (scenario_.world_size > 1)
      return {std::move(config), rank.communicator(), rank.device(), options};
    return is_on_cpu_ ? EmbeddingCollection(std::move(config), options)
                      : EmbeddingCollection(std::move(config), rank.device(), options);
  }

  /// As the plain kernel does. A GPU adds a hot row's gradients chunk by chunk.
  [[nodiscard]] bool sums_in_order(const StepInputs& step) const {
    std::int64_t id_count = 0;
    for (const RankInputs& own : step.ranks) id_count += count_of(own.features.values);
    return is_on_cpu_ || id_count <= std::int64_t{1} << scenario_.tuning.gpu_chunk_bits;
  }

  /// The right rates hold only for the backward pass itself.
  void train(EmbeddingCollection& tables, const RankInputs& inputs, float rate_factor) const {
    const float common_rate =
        scenario_.seed % 2 == 0 ? config_.tables.front().optimizer.learning_rate : 5;
    tables.set_learning_rate(common_rate * rate_factor);
    for (const TableConfig& table : config_.tables) {
      const float rate = table.optimizer.learning_rate;
      if (rate != common_rate) tables.set_learning_rate(table.name, rate * rate_factor);
    }
    std::vector<Vectors> gradients = inputs.gradients;
    for (std::size_t i = 0; i < lookups_.size(); i += 2) {
      if (is_frozen(config_.tables[lookups_[i].table])) gradients[i] = {};
    }
    tables.backward(gradients);
    tables.set_learning_rate(7);
  }

  /// On one rank. The others are already in the step, and none may notice.
  void check_refusals(Rank rank, EmbeddingCollection& tables, std::size_t step) const {
    const Random random = Random(scenario_.seed).at(step);
    if (random.below(scenario_.world_size) != rank) return;
    const bool has_real_streams = is_on_cpu_ && scenario_.world_size == 1;
    check_bad_batches(config_.tables, steps_[step].ranks[rank].features,
                      has_real_streams ? Flaws::All : Flaws::FoundOnHost, random,
                      [&](const JaggedBatch& bad) {
                        static_cast<void>(tables.forward(bad, steps_[step].info.training));
                      });
  }

  void check_own_stages(RankContext& rank) {
    const Rank own = rank.communicator().rank();
    check_own_collectives(*rank.device().create_stream("dense"), rank.communicator(),
                          Random(scenario_.seed));
    const std::vector<std::vector<Vectors>> outputs = run_own_stages(rank, scenario_, steps_);
    for (std::size_t step = 0; step < outputs.size(); ++step) {
      for (std::size_t i = 0; i < lookups_.size(); ++i) {
        compare(outputs[step][i], record_.steps[step].ranks[own][i].output, i, own,
                fmt::format("that of the verified run in step {}, under StagedPipeline", step));
      }
    }
  }

  /// A collection whose rates are halved must go on as one that was made with those rates, and has
  /// loaded its checkpoint.
  void check_resuming(RankContext& rank, EmbeddingCollection& tables) {
    const auto step =
        std::ranges::find_if(steps_, [](const StepInputs& own) { return own.info.training; });
    if (step == steps_.end()) return;
    const Rank own = rank.communicator().rank();
    const RankInputs& inputs = step->ranks[own];
    const TrainingState state{.position = {5, 3, 1}, .tensors = {{"dense", {{2}, {0.5F, -1}}}}};
    tables.save(folder_.path() / "checkpoint", state);
    const auto update_count = std::make_shared<std::atomic<std::int64_t>>();
    const OwnParts parts = plain_own_parts(scenario_.seed % 3 != 0, update_count);
    EmbeddingCollection resumed = make(rank, 0.5F, sums_in_order(*step) ? parts : OwnParts());
    static_cast<void>(resumed.forward(inputs.features));
    resumed.backward(inputs.gradients);
    const auto evaluate = [&] { return resumed.forward(inputs.features, false); };
    check_updates_are_over(*update_count, evaluate);
    if (scenario_.seed % 4 == 0) {
      check_failed_load(
          rank, folder_.path() / "checkpoint",
          [&](const std::string& path) { static_cast<void>(resumed.load(path)); }, evaluate);
    }
    if (resumed.load(folder_.path() / "checkpoint").state != state) {
      fail(own, "", "the training state that was saved comes back changed");
    }
    static_cast<void>(tables.forward(inputs.features));
    train(tables, inputs, 0.5F);
    static_cast<void>(resumed.forward(inputs.features));
    resumed.backward(inputs.gradients);
    const std::vector<Vectors> outputs = tables.forward(inputs.features, false);
    const std::vector<Vectors> expected = evaluate();
    for (std::size_t i = 0; i < lookups_.size(); ++i) {
      compare(outputs[i], expected[i], i, own,
              "that of a collection which loaded its checkpoint, a step later at half the rate");
    }
  }

  /// A checkpoint leaves out untouched rows, which must lose what they have learnt or loaded since.
  /// A collection that has only evaluated is loaded in place, and must forget what it has seen too.
  void check_going_back(Rank rank, EmbeddingCollection& tables, EmbeddingCollection& untrained,
                        const std::vector<Vectors>& trained_outputs) {
    const std::vector<Vectors> expected = untrained.forward(first_features(rank), false);
    untrained.save(folder_.path() / "untrained");
    if (std::filesystem::exists(folder_.path() / "checkpoint"))
      check_load(rank, untrained, "checkpoint", trained_outputs);
    check_load(rank, tables, "untrained", expected);
    check_load(rank, untrained, "untrained", expected);
  }

  void check_load(Rank rank, EmbeddingCollection& tables, const std::string& checkpoint,
                  const std::vector<Vectors>& expected) {
    static_cast<void>(tables.load(folder_.path() / checkpoint));
    const std::vector<Vectors> outputs = tables.forward(first_features(rank), false);
    for (std::size_t i = 0; i < lookups_.size(); ++i)
      compare(outputs[i], expected[i], i, rank, "that of the tables whose checkpoint it loaded");
  }

  [[nodiscard]] const JaggedBatch& first_features(Rank rank) const {
    return steps_.front().ranks[rank].features;
  }

  void check_pretrained(Rank rank, EmbeddingCollection& tables) {
    tables.load_weights(pretrained_->name, pretrained_path_);
    const auto is_own = [&](const Lookup& lookup) {
      return &config_.tables[lookup.table] == pretrained_;
    };
    const auto lookup = std::ranges::find_if(lookups_, is_own);
    // Another table that reads the feature may have fewer rows.
    std::int64_t count = pretrained_->num_embeddings;
    for (const Lookup& other : lookups_) {
      if (other.feature == lookup->feature)
        count = std::min(count, config_.tables[other.table].num_embeddings);
    }
    std::vector<std::vector<std::int64_t>> bags;
    Vectors expected{.width = pretrained_->embedding_dim};
    for (std::int64_t row = rank; row < count; row += scenario_.world_size, ++expected.count) {
      bags.push_back({row});
      for (std::int64_t column = 0; column < expected.width; ++column)
        expected.values.push_back(pretrained_weight(row, column));
    }
    JaggedBatch batch;
    for (const Lookup& each : lookups_) {
      if (std::ranges::count(batch.keys, each.feature) > 0) continue;
      batch.add(each.feature, each.feature == lookup->feature ? bags : decltype(bags)(bags.size()));
    }
    if (std::ranges::any_of(config_.tables, &TableConfig::weighted))
      batch.weights.assign(batch.values.size(), 1);
    const auto index = static_cast<std::size_t>(lookup - lookups_.begin());
    compare(tables.forward(batch, false)[index], expected, index, rank,
            "the rows that load_weights read");
  }

  void compare(const Vectors& actual, const Vectors& expected, std::size_t lookup, Rank rank,
               const std::string& what) {
    compared += count_of(expected.values);
    if (are_same_vectors(actual, expected)) return;
    fail(rank, config_.tables[lookups_[lookup].table].name,
         fmt::format("its output {:?} is not {}", lookups_[lookup].output_name, what));
  }

  void fail(Rank rank, const std::string& table, const std::string& message) {
    if (finding) return;
    finding = {.check = std::string(kCollectionParity),
               .message = fmt::format("EmbeddingCollection on rank {}: {}", rank, message),
               .ranks = {rank},
               .table = table};
  }

  const Scenario& scenario_;
  const Record& record_;
  EmbeddingsConfig config_;
  std::vector<Lookup> lookups_;
  std::vector<StepInputs> steps_;
  TemporaryFolder folder_;
  CollectionOptions options_;
  const TableConfig* pretrained_ = nullptr;
  std::string pretrained_path_;
  bool is_on_cpu_;
};

}  // namespace

void check_updates_are_over(const std::atomic<std::int64_t>& update_count,
                            const std::function<std::vector<Vectors>()>& evaluate) {
  const std::int64_t before = update_count;
  evaluate();
  if (update_count != before) throw InvariantError("backward returned before its last update");
}

void check_failed_load(RankContext& rank, const std::string& checkpoint,
                       const std::function<void(const std::string&)>& load,
                       const std::function<std::vector<Vectors>()>& evaluate) {
  const std::vector<Vectors> before = evaluate();
  flip_saved_bit(rank, checkpoint);
  if (!is_refused([&] { load(checkpoint); })) throw InvariantError("it loaded a damaged file");
  flip_saved_bit(rank, checkpoint);
  std::vector<Vectors> after;
  if (is_refused([&] { after = evaluate(); })) return;
  if (!std::ranges::equal(after, before, are_same_vectors))
    throw InvariantError("after a load that failed, it goes on with changed tables");
}

void check_collection_parity(const Scenario& scenario, const RunOptions& options,
                             const Record& record, Verdict& verdict) {
  CheckResult& result = verdict.checks.emplace_back(
      CheckResult{.name = std::string(kCollectionParity), .reason = "the run did not pass"});
  if (!verdict.findings.empty()) return;
  result.reason = why_no_collection(scenario);
  if (options.job != nullptr || options.metadata_only || options.replace_parts ||
      options.checkpoint.load) {
    result.reason = "it needs a whole run of the library's own parts in the simulator";
  }
  std::vector<StepInputs> steps;
  if (result.reason.empty()) {
    const std::unique_ptr<BatchLoader> loader = make_batch_loader(scenario);
    while (std::optional<StepInputs> step = loader->next()) steps.push_back(std::move(*step));
    if (steps.size() != record.steps.size()) result.reason = "the run did not verify every step";
  }
  if (!result.reason.empty()) {
    return verdict.unchecked.push_back(
        {"collection", "[collection] was not checked: " + result.reason});
  }
  const auto has_ids = [](const StepInputs& step) {
    return std::ranges::any_of(step.ranks,
                               [](const RankInputs& own) { return !own.features.values.empty(); });
  };
  if (std::ranges::none_of(steps, has_ids)) {
    result.reason = "no batch had any id";
    return;
  }
  CollectionRun run(scenario, record, std::move(steps), options.device == ComputeDevice::Cpu);
  const RuntimeReport report =
      backend_of(nullptr).run({.ranks = {.world = world_of(scenario),
                                         .schedule_seed = options.schedule_seed,
                                         .dropped_waits = options.dropped_waits},
                               .device = options.device},
                              [&](RankContext& rank) { run.run_rank(rank); });
  result.compared = result.exact = run.compared;
  result.status = CheckStatus::Pass;
  if (report.failure && !run.finding) {
    run.finding = checks::finding_of(*report.failure);
    run.finding->message = "EmbeddingCollection: " + run.finding->message;
  }
  if (run.finding) verdict.fail(*run.finding);
}

}  // namespace shardsim::sim
