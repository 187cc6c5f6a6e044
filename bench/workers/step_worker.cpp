// Whole training steps, for bench/comparison/sharded_step.py and mch.py.
//
// Usage: step_worker [RANKS FOLDER]. Given those it starts that many processes over MPI, whose
// pipes lie in the folder. Each rank adds its number to the name of any file.
//
// {"tables", "batch_size", "gradients", "dlrm"} starts afresh, and replies with the plan.
// {"ids", "dense", "outputs"} trains on the batches of a file, through the DLRM's dense layers or
// else with the fixed gradients, and may write the last outputs to a file.

#include <sched.h>
#include <sys/stat.h>

#include <numeric>

#include "requests.h"
#include "shardsim/backend/mpi_launch.h"
#include "shardsim/comm/mpi_session.h"
#include "shardsim/device/cpu_device.h"
#include "shardsim/embedding/sharded/sharded_embeddings.h"
#include "shardsim/train/dlrm.h"
#include "table_request.h"

namespace shardsim::bench {
namespace {

constexpr std::int64_t kDenseCount = 13;

class StepWorker {
 public:
  explicit StepWorker(Communicator& world) : world_(world) {}

  Json operator()(const Json& request) {
    return request.contains("tables") ? build(request) : train(request);
  }

 private:
  [[nodiscard]] std::string own_file(const std::string& name) const {
    return name + std::to_string(world_.rank());
  }

  Json build(const Json& request) {
    dlrm_.reset();
    embeddings_.reset();
    EmbeddingsConfig config;
    bags_ = {.stride = request.at("batch_size")};
    for (const Json& keys : request.at("tables")) {
      bags_.keys.push_back(config.tables.emplace_back(table_of(keys)).name);
      bags_.stride_per_key.push_back(bags_.stride);
      bags_.lengths.insert(bags_.lengths.end(), bags_.stride, keys.at("bag_length").get<int>());
    }
    embeddings_ = std::make_unique<ShardedEmbeddings>(config, world_, *stream_);
    for (const auto& shard : embeddings_->held_shards()) write_initial_weights(*shard);
    gradients_ =
        upload(*stream_, read_array<float>(own_file(request.at("gradients"))), "gradients");
    if (request.contains("dlrm")) {
      const Json& layers = request.at("dlrm");
      const DlrmConfig dense{.dense_arch_layer_sizes = layers.at("dense"),
                             .over_arch_layer_sizes = layers.at("over")};
      dlrm_ = std::make_unique<Dlrm>(dense, config, kDenseCount, world_, *stream_);
    }
    Json plan = Json::array();
    for (const TablePlan& table : embeddings_->plan().tables) {
      Json& shards = plan.emplace_back();
      for (const Shard& shard : table.shards) {
        shards.push_back({{"rank", shard.rank},
                          {"offsets", {shard.rows.begin, shard.columns.begin}},
                          {"sizes", {shard.rows.size(), shard.columns.size()}}});
      }
    }
    return {{"shards", plan}};
  }

  /// As `first_weights` in bench/comparison/torchrec_step.py.
  void write_initial_weights(TableShard& held) const {
    constexpr std::int64_t kRowsAtOnce = 256;
    const Shard& shard = embeddings_->plan().tables[held.table()].shards[held.shard()];
    for (std::int64_t first = 0; first < shard.rows.size(); first += kRowsAtOnce) {
      std::vector<std::int64_t> rows(std::min(kRowsAtOnce, shard.rows.size() - first));
      std::iota(rows.begin(), rows.end(), first);
      RowValues values = held.read(rows);
      auto weight = values.weights.begin();
      for (const std::int64_t row : rows) {
        const std::int64_t phase = held.table() + shard.rows.begin + row;
        for (std::int64_t column = shard.columns.begin; column < shard.columns.end; ++column) {
          *weight++ = static_cast<float>((phase + 5 * column) % 61 - 30) / 256;
        }
      }
      held.write(values);
    }
  }

  [[nodiscard]] std::vector<DeviceBatch> read_batches(const std::string& file) {
    const auto ids = read_array<std::int64_t>(file);
    const std::int64_t size = std::reduce(bags_.lengths.begin(), bags_.lengths.end());
    std::vector<float> labels(bags_.stride);
    for (std::size_t sample = 0; sample < labels.size(); sample += 4) labels[sample] = 1;
    const std::vector<float> dense(bags_.stride * kDenseCount, 0.5F);
    std::vector<DeviceBatch> batches;
    for (auto first = ids.begin(); ids.end() - first >= size; first += size) {
      bags_.values.assign(first, first + size);
      batches.push_back({{.step = step_++},
                         KeyedJaggedTensor::on_host(bags_).to(*stream_),
                         upload(*stream_, dense, "dense features"),
                         upload(*stream_, labels, "labels")});
    }
    return batches;
  }

  Json train(const Json& request) {
    const std::vector<DeviceBatch> batches = read_batches(own_file(request.at("ids")));
    const bool is_dense = request.value("dense", false);
    Stream& stream = *stream_;
    Embeddings outputs;
    world_.enqueue(stream, {.kind = CollectiveKind::Barrier, .label = "start"});
    const double seconds = seconds_of([&] {
      for (const DeviceBatch& batch : batches) {
        outputs = {};
        const auto context = embeddings_->start_splits(stream, batch.features, batch.step);
        embeddings_->distribute_ids(stream, *context);
        embeddings_->lookup(stream, *context);
        outputs = embeddings_->distribute_output(stream, *context);
        if (is_dense) dlrm_->forward(stream, batch, outputs);
        embeddings_->backward(stream, *context,
                              is_dense ? dlrm_->backward(stream, batch, outputs) : gradients_);
      }
      world_.enqueue(stream, {.kind = CollectiveKind::Barrier, .label = "end"});
      stream.synchronize();
    });
    if (request.contains("outputs")) {
      const std::vector<float> values = download(stream, outputs.values);
      write_array(own_file(request.at("outputs")), std::span(values));
      world_.enqueue(stream, {.kind = CollectiveKind::Barrier, .label = "written"});
    }
    return {{"seconds", seconds}};
  }

  Communicator& world_;
  std::unique_ptr<Stream> stream_ = make_cpu_device()->create_stream("main");
  std::unique_ptr<ShardedEmbeddings> embeddings_;
  std::unique_ptr<Dlrm> dlrm_;
  JaggedBatch bags_;
  Tensor<float> gradients_;
  std::int64_t step_ = 0;
};

std::string pipe_of(const std::string& folder, Rank rank) {
  return folder + "/requests" + std::to_string(rank);
}

/// Deals the cores out in turn. A rank that a pipe wakes may otherwise land on its waker's.
void take_own_cores(const Communicator& world) {
  cpu_set_t cores;
  if (::sched_getaffinity(0, sizeof cores, &cores) != 0 || CPU_COUNT(&cores) < world.size()) return;
  for (int core = 0, inputs = 0; core < CPU_SETSIZE; ++core) {
    if (CPU_ISSET(core, &cores) && inputs++ % world.size() != world.rank()) CPU_CLR(core, &cores);
  }
  ::sched_setaffinity(0, sizeof cores, &cores);
}

// Rank 0 passes the requests on through pipes, since a rank that waited for them in MPI would poll,
// and take time from the peer.
int serve_as_rank(const std::string& folder) {
  const auto session = start_mpi();
  Communicator& world = session->world();
  take_own_cores(world);
  StepWorker worker(world);
  if (world.rank() > 0) {
    std::ifstream pipe(pipe_of(folder, world.rank()));
    for (std::string line; std::getline(pipe, line);) worker(Json::parse(line));
    return 0;
  }
  std::vector<std::ofstream> pipes;
  for (Rank rank = 1; rank < world.size(); ++rank) pipes.emplace_back(pipe_of(folder, rank));
  return serve_requests([&](const Json& request) {
    for (std::ofstream& pipe : pipes) pipe << request << '\n' << std::flush;
    return worker(request);
  });
}

int run(const std::vector<std::string>& arguments) {
  if (arguments.empty()) return serve_requests(StepWorker(*make_single_rank_communicator()));
  const std::string& folder = arguments.at(1);
  if (sim::is_under_mpi_launcher()) return serve_as_rank(folder);
  const std::int32_t rank_count = std::stoi(arguments[0]);
  for (Rank rank = 1; rank < rank_count; ++rank) {
    if (::mkfifo(pipe_of(folder, rank).c_str(), S_IRUSR | S_IWUSR) != 0) {
      throw std::runtime_error("cannot make a pipe in " + folder);
    }
  }
  return sim::run_mpi_launch(
      sim::plan_local_mpi_launch(rank_count, {sim::current_executable(), arguments[0], folder}));
}

}  // namespace
}  // namespace shardsim::bench

int main(int argc, char** argv) try {
  return shardsim::bench::run({argv + 1, argv + argc});
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
