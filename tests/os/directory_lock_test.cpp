#include "shardsim/os/file_system.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <future>

#include "shardsim/checkpoint/checkpoint_types.h"
#include "shardsim/embeddings.h"
#include "tests/support/scratch_folder.h"

namespace shardsim {
namespace {

bool another_thread_can_lock(const std::string& directory, LockMode mode) {
  return std::async(std::launch::async,
                    [&] { return local_file_system().try_lock(directory, mode) != nullptr; })
      .get();
}

TEST(DirectoryLock, readers_share_it_and_a_writer_has_it_alone) {
  const test::ScratchFolder folder;
  const std::string directory = folder.path("made");
  DirectoryLocks locks = lock_directories(local_file_system(), {directory + "/.", directory});
  EXPECT_FALSE(another_thread_can_lock(directory, LockMode::Shared));
  locks = {};
  locks = lock_directories(local_file_system(), {.read = directory});
  EXPECT_TRUE(another_thread_can_lock(directory, LockMode::Shared));
  EXPECT_FALSE(another_thread_can_lock(directory, LockMode::Exclusive));
  locks = {};
  EXPECT_TRUE(another_thread_can_lock(directory, LockMode::Exclusive));
}

TEST(DirectoryLock, a_save_that_would_wait_for_its_own_thread_is_refused) {
  const test::ScratchFolder folder;
  const std::string directory = folder.path("saved");
  EmbeddingCollection tables({.tables = {{.name = "t", .num_embeddings = 7, .embedding_dim = 4}}});
  {
    const DirectoryLocks locks = lock_directories(local_file_system(), {.written = directory});
    EXPECT_THAT([&] { tables.save(directory); },
                testing::ThrowsMessage<CheckpointError>(testing::HasSubstr("in use")));
  }
  tables.save(directory);
  EXPECT_TRUE(another_thread_can_lock(directory, LockMode::Exclusive));
}

TEST(Checkpoint, a_collection_does_not_replace_that_of_another_shape) {
  const test::ScratchFolder folder;
  const std::string directory = folder.path("saved");
  EmbeddingCollection narrow({.tables = {{.name = "t", .num_embeddings = 7, .embedding_dim = 4}}});
  EmbeddingCollection wide({.tables = {{.name = "t", .num_embeddings = 7, .embedding_dim = 8}}});
  narrow.save(directory);
  EXPECT_THAT([&] { wide.save(directory); },
              testing::ThrowsMessage<CheckpointError>(testing::HasSubstr("[7, 4] in it")));
  EXPECT_NO_THROW(static_cast<void>(narrow.load(directory)));
}

}  // namespace
}  // namespace shardsim
