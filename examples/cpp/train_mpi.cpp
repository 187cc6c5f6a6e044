// Trains under the program's own MPI, with its own dense model and learning rate schedule. Items
// are pretrained and frozen, and users learn. The world's first rank stands for the rest of a job:
// it takes no part.
//
// Usage: mpirun -n 4 train_mpi items.npy CHECKPOINT_DIRECTORY
#include <shardsim/embeddings.h>
#include <shardsim/mpi.h>

#include <array>
#include <cmath>
#include <cstdio>
#include <random>

using namespace shardsim;

namespace {

constexpr std::int64_t kUsers = 24;
constexpr std::int64_t kItems = 32;
constexpr std::int64_t kWidth = 4;
constexpr std::int64_t kBatchSize = 32;
constexpr int kSteps = 120;

struct Samples {
  JaggedBatch features;
  std::vector<float> labels;
};

// A user likes the items that have one bit set. Row i of items.npy has i's low four bits, as ±1.
Samples draw_samples(std::uint32_t seed) {
  std::mt19937 random(seed);
  std::vector<std::vector<std::int64_t>> users;
  std::vector<std::vector<std::int64_t>> items;
  Samples samples;
  for (std::int64_t i = 0; i < kBatchSize; ++i) {
    const auto user = static_cast<std::int64_t>(random() % kUsers);
    const auto item = static_cast<std::int64_t>(random() % kItems);
    users.push_back({user});
    items.push_back({item});
    samples.labels.push_back(static_cast<float>((item >> (user % kWidth)) & 1));
  }
  samples.features.add("user", users);
  samples.features.add("item", items);
  return samples;
}

// The dense model: logistic regression on the products of the two vectors' elements.
struct DenseModel {
  std::vector<float> weights = std::vector<float>(kWidth, 1);

  /// Takes a step, fills in the gradient of `users`, and returns the mean loss of all ranks.
  float train(MPI_Comm comm, const Vectors& users, const Vectors& items,
              const std::vector<float>& labels, float rate, Vectors& user_gradients) {
    user_gradients = users;
    std::array<float, kWidth + 1> sums{};  // The weights' gradients, and the loss.
    for (std::int64_t sample = 0; sample < kBatchSize; ++sample) {
      const float* user = &users.values[sample * kWidth];
      const float* item = &items.values[sample * kWidth];
      float logit = 0;
      for (std::int64_t i = 0; i < kWidth; ++i) logit += weights[i] * user[i] * item[i];
      const float slope = (1 / (1 + std::exp(-logit)) - labels[sample]) / kBatchSize;
      sums.back() += std::log1p(std::exp(labels[sample] > 0 ? -logit : logit)) / kBatchSize;
      for (std::int64_t i = 0; i < kWidth; ++i) {
        sums[i] += slope * user[i] * item[i];
        user_gradients.values[sample * kWidth + i] = slope * weights[i] * item[i];
      }
    }
    int size = 0;
    MPI_Comm_size(comm, &size);
    MPI_Allreduce(MPI_IN_PLACE, sums.data(), sums.size(), MPI_FLOAT, MPI_SUM, comm);
    for (std::int64_t i = 0; i < kWidth; ++i)
      weights[i] -= rate * sums[i] / static_cast<float>(size);
    return sums.back() / static_cast<float>(size);
  }
};

EmbeddingsConfig model_config() {
  const TableConfig user{.name = "user",
                         .num_embeddings = kUsers,
                         .embedding_dim = kWidth,
                         .optimizer = {.type = OptimizerType::RowwiseAdagrad}};
  const TableConfig item{.name = "item",
                         .num_embeddings = kItems,
                         .embedding_dim = kWidth,
                         .sharding_type = ShardingType::RowWise};
  return {.tables = {user, item}};
}

bool train(MPI_Comm comm, const std::string& items_path, const std::string& directory) {
  const std::unique_ptr<MpiSession> session = attach_mpi(comm);
  Communicator& world = session->world();
  EmbeddingCollection tables(model_config(), world, {.frozen_tables = {"item"}});
  tables.load_weights("item", items_path);

  const JaggedBatch probe = draw_samples(0).features;
  const Vectors pretrained = tables.forward(probe, false)[tables.index_of("item")];

  DenseModel dense;
  float loss = 0;
  for (int step = 0; step < kSteps; ++step) {
    const float rate = 0.5F * static_cast<float>(kSteps - step) / kSteps;
    const Samples samples = draw_samples(1 + step * world.size() + world.rank());
    const std::vector<Vectors> outputs = tables.forward(samples.features);
    std::vector<Vectors> gradients(outputs.size());  // The frozen table's stays empty.
    loss = dense.train(comm, outputs[0], outputs[1], samples.labels, rate, gradients[0]);
    tables.set_learning_rate(rate);
    tables.backward(gradients);
    if (world.rank() == 0 && step % 30 == 0) std::printf("step %d: loss %.3f\n", step, loss);
  }
  tables.save(directory, {.position = {.step = kSteps},
                          .tensors = {{"dense", {.shape = {kWidth}, .values = dense.weights}}}});

  // Any world can load the checkpoint: here, each rank by itself.
  EmbeddingCollection alone(model_config());
  const RestoredState restored = alone.load(directory);
  const std::vector<Vectors> outputs = tables.forward(probe, false);
  return loss < 0.1F && outputs[1] == pretrained && alone.forward(probe, false) == outputs &&
         restored.state.tensors.at("dense").values == dense.weights;
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 3) {
    std::fputs("usage: mpirun -n 4 train_mpi items.npy CHECKPOINT_DIRECTORY\n", stderr);
    return 2;
  }
  MPI_Init(&argc, &argv);
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm trainers = MPI_COMM_NULL;
  MPI_Comm_split(MPI_COMM_WORLD, rank == 0 ? MPI_UNDEFINED : 0, rank, &trainers);

  bool succeeded = true;
  if (trainers != MPI_COMM_NULL) {
    try {
      succeeded = train(trainers, argv[1], argv[2]);
    } catch (const std::exception& error) {
      std::fprintf(stderr, "trainer %d stops: %s\n", rank - 1, error.what());
      succeeded = false;
    }
    MPI_Comm_free(&trainers);
  }
  MPI_Finalize();
  return succeeded ? 0 : 1;
}
