// One process, without MPI: a step that can be worked by hand, and a bad id.
#include <shardsim/embeddings.h>

#include <iostream>

using namespace shardsim;

int main() {
  const TableConfig item{.name = "item", .num_embeddings = 4091, .embedding_dim = 2};
  EmbeddingCollection tables({.tables = {item}, .dyadic_weights = true});

  JaggedBatch batch;
  batch.add("item", {{1, 2}, {}, {4090}});
  const std::vector<Vectors> outputs = tables.forward(batch);  // One 3 × 2 matrix.
  tables.set_learning_rate(0.25F);
  tables.backward({{.count = 3, .width = 2, .values = {1, 1, 0, 0, 2, 2}}});

  const float moved = tables.forward(batch, false)[0].values[4] - outputs[0].values[4];
  std::cout << "row 4090 moved by " << moved << '\n';
  if (moved != -0.5F) return 1;

  try {
    batch.values.back() = 4091;
    static_cast<void>(tables.forward(batch));
  } catch (const InputError& error) {
    std::cout << "refused: " << error.what() << '\n';
    return 0;
  }
  return 1;
}
