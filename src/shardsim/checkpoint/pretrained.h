#pragma once

#include <cstdint>
#include <string>

#include "shardsim/embedding/sharded/sharded_embeddings.h"
#include "shardsim/os/file_system.h"

// Tables that start from a .npy or safetensors file. Both calls are collective over the world that
// the embeddings were made on, and block the host. If one rank fails, all throw its error: an
// InputError, or an EnvironmentError for a failing disk. A rank without a shard opens nothing.
namespace shardsim {

struct WeightsSource {
  FileSystem* files = nullptr;
  std::string path;
  std::string tensor;  ///< As `read_matrix_header` takes it.
};

/// Reads the header alone, and throws unless it describes the table.
void check_pretrained(Stream& stream, Communicator& world, const WeightsSource& source,
                      const ShardedEmbeddings& embeddings, std::int32_t table);

/// Each rank reads the header and its own elements, and zeroes their optimizer state. A value that
/// is not finite in the table's precision is an error that leaves the table partly loaded.
void load_pretrained(Stream& stream, Communicator& world, const WeightsSource& source,
                     ShardedEmbeddings& embeddings, std::int32_t table);

}  // namespace shardsim
