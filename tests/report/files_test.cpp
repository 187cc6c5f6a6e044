#include <gmock/gmock.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include <bit>
#include <csignal>
#include <limits>
#include <nlohmann/json.hpp>

#include "shardsim/core/error.h"
#include "shardsim/os/atomic_file.h"
#include "shardsim/report/record_file.h"
#include "tests/support/scratch_folder.h"

namespace shardsim::sim {
namespace {

using test::contents_of;
using test::ScratchFolder;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

TEST(AtomicFile, keeps_the_old_contents_until_the_commit) {
  const ScratchFolder folder;
  const std::string path = folder.write("a", "old");
  AtomicFile file(path);
  file.write("ne");
  file.write("w");
  EXPECT_EQ(contents_of(path), "old");
  file.commit();
  EXPECT_EQ(contents_of(path), "new");
  EXPECT_THAT(folder.names(), ElementsAre("a"));
}

TEST(AtomicFile, leaves_nothing_when_dropped) {
  const ScratchFolder folder;
  AtomicFile(folder.path("a")).write("half");
  EXPECT_THAT(folder.names(), testing::IsEmpty());
}

TEST(AtomicFile, follows_a_link_and_keeps_the_permissions) {
  namespace fs = std::filesystem;
  const ScratchFolder folder;
  const std::string target = folder.write("target", "old");
  const fs::perms secret = fs::perms::owner_read | fs::perms::owner_write;
  fs::permissions(target, secret);
  fs::create_symlink(target, folder.path("link"));
  AtomicFile file(folder.path("link"));
  file.write("new");
  file.commit();
  EXPECT_TRUE(fs::is_symlink(folder.path("link")));
  EXPECT_EQ(contents_of(target), "new");
  EXPECT_EQ(fs::status(target).permissions(), secret);
}

TEST(AtomicFile, writes_into_a_pipe_instead_of_replacing_it) {
  const ScratchFolder folder;
  const std::string path = folder.path("pipe");
  ASSERT_EQ(::mkfifo(path.c_str(), 0600), 0);
  std::fstream reader(path, std::ios::in | std::ios::out);
  AtomicFile file(path);
  file.write("through\n");
  file.commit();
  ASSERT_TRUE(std::filesystem::is_fifo(path));
  std::string line;
  std::getline(reader, line);
  EXPECT_EQ(line, "through");
}

TEST(AtomicFile, refuses_a_bad_path_by_name) {
  const ScratchFolder folder;
  EXPECT_THAT([&] { AtomicFile(folder.path("no/such")).commit(); },
              ThrowsMessage<InputError>(HasSubstr("no/such: cannot be written")));
  EXPECT_THAT([&] { AtomicFile(folder.path()).commit(); },
              ThrowsMessage<InputError>(HasSubstr("directory")));
  EXPECT_THROW(AtomicFile("").commit(), InputError);
}

TEST(AtomicFile, loses_nothing_when_the_disk_takes_no_more) {
  const ScratchFolder folder;
  const std::string path = folder.write("a", "old");
  rlimit usual{};
  ASSERT_EQ(::getrlimit(RLIMIT_FSIZE, &usual), 0);
  const rlimit small = {1 << 20, usual.rlim_max};
  const auto handler = std::signal(SIGXFSZ, SIG_IGN);
  ASSERT_EQ(::setrlimit(RLIMIT_FSIZE, &small), 0);
  EXPECT_THROW(AtomicFile(path).write(std::string(2 << 20, 'x')), EnvironmentError);
  ::setrlimit(RLIMIT_FSIZE, &usual);
  std::signal(SIGXFSZ, handler);
  EXPECT_EQ(contents_of(path), "old");
  EXPECT_THAT(folder.names(), ElementsAre("a"));
}

nlohmann::json written(const Record& record) {
  const ScratchFolder folder;
  AtomicFile file(folder.path("record.json"));
  write_record(record, file);
  return nlohmann::json::parse(contents_of(folder.path("record.json")));
}

TEST(RecordFile, has_the_documented_shape) {
  const RecordedLookup lookup{.table = "it\"em",
                              .feature = "item",
                              .ids = {{1, -2}, {}},
                              .output = {2, 1, {0.5F, 0}},
                              .grad = Vectors{2, 1, {2, 4}}};
  Record record{.world_size = 2, .tables = {{"item", {{1, {{0.25F}, {-0.25F}}}}}}};
  record.steps.emplace_back().ranks = {{lookup}, {}};
  EXPECT_EQ(written(record), nlohmann::json::parse(R"({"format": 1, "world_size": 2,
    "steps": [{"ranks": [{"lookups": [{"table": "it\"em", "feature": "item", "ids": [[1, -2], []],
      "weights": null, "remapped": null, "output": [[0.5], [0.0]], "grad": [[2.0], [4.0]]}]},
      {"lookups": []}]}],
    "tables": [{"name": "item", "rows": {"1": {"initial": [0.25], "final": [-0.25]}}}]})"));
}

TEST(RecordFile, floats_read_back_bit_for_bit_as_doubles) {
  using Limits = std::numeric_limits<float>;
  std::vector<float> values = {0.1F, -0.0F, Limits::max(), Limits::denorm_min(), 16777216.0F};
  // Enough of them to fill the writer's buffer.
  for (int i = 1; i < 5000; ++i) values.push_back(1.0F / static_cast<float>(i));
  const Record record{.tables = {{"t", {{0, {values, {Limits::quiet_NaN()}}}}}}};
  const nlohmann::json row = written(record)["tables"][0]["rows"]["0"];
  ASSERT_EQ(row["initial"].size(), values.size());
  for (std::size_t i = 0; i < values.size(); ++i) {
    ASSERT_EQ(std::bit_cast<std::uint64_t>(row["initial"][i].get<double>()),
              std::bit_cast<std::uint64_t>(double{values[i]}));
  }
  EXPECT_TRUE(row["final"][0].is_null());
}

}  // namespace
}  // namespace shardsim::sim
