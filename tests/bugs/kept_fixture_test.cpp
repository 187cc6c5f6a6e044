#include <gmock/gmock.h>

#include "shardsim/core/error.h"
#include "tests/support/scratch_folder.h"
#include "tools/repro/known_bugs.h"

namespace shardsim::cli {
namespace {

TEST(KeptBugFixture, opens_whole_and_reproduces) {
  const sim::KnownBug bug = load_known_bugs("fixtures/formats/1/bugs").at(0);
  EXPECT_THAT(
      (std::vector{bug.id, bug.source, bug.title, bug.mistake, bug.right, bug.note,
                   bug.expected_check, bug.expected_words.at(0), bug.near_miss.value().why,
                   bug.near_miss->overrides.at(0)}),
      testing::ElementsAre(
          "an-id-past-the-table", "made up, to keep this format", "An id is one past its table",
          "The table has 5 rows, and a batch has id 5.", "Ids end at 4.", "Nobody reported this.",
          "preflight", "id 5", "With one more row the id fits.", "tables.item.num_embeddings=6"));
  EXPECT_TRUE(reproduce(bug).ok());
}

TEST(KeptBugFixture, a_newer_format_is_refused_before_its_keys) {
  const test::ScratchFolder folder;
  folder.write("new/bug.toml", "format = 2\nnovelty = true\n");
  EXPECT_THAT(
      [&] { return load_known_bugs(folder.path()); },
      testing::ThrowsMessage<InputError>(testing::HasSubstr("bug.toml: format 2 is newer")));
}

}  // namespace
}  // namespace shardsim::cli
