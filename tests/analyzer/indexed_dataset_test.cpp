#include <gmock/gmock.h>

#include "shardsim/core/error.h"
#include "shardsim/data/analyzer/indexed_builder.h"
#include "shardsim/runtime/memory_file_system.h"
#include "tests/analyzer/analyzer_support.h"

namespace shardsim::analysis {
namespace {

using test::contents_of;
using test::DatasetItems;
using test::items_of;

constexpr const char* kFiveItems = "fixtures/indexed/five-items";

struct DatasetInMemory {
  sim::MemoryFileSystem files;

  void build(IntegerType type, const std::function<void(IndexedDatasetBuilder&)>& add) {
    StagedFiles staged({.files = &files, .directory = "d", .batch_size = 2});
    IndexedDatasetBuilder builder(staged, "x", type);
    add(builder);
    builder.finalize();
    staged.commit();
  }

  void expect_bytes_of(const std::string& prefix) {
    EXPECT_EQ(files.contents("d/x.bin"), contents_of(prefix + ".bin"));
    EXPECT_EQ(files.contents("d/x.idx"), contents_of(prefix + ".idx"));
  }

  void build_five_items() {
    build(IntegerType::I16, [](IndexedDatasetBuilder& builder) {
      builder.add_item(std::vector<std::int64_t>{1, 2, 3});
      builder.add_item({});
      builder.end_document();
      builder.add_items(std::vector<std::int64_t>{300, -1, -32768, 32767, 0, 7, 42},
                        std::vector<std::int64_t>{2, 4, 1});
    });
  }
};

TEST(IndexedDataset, the_committed_one_opens_whole) {
  EXPECT_EQ(items_of(kFiveItems),
            (DatasetItems{{1, 2, 3}, {}, {300, -1}, {-32768, 32767, 0, 7}, {42}}));
  const IndexedDataset dataset(local_file_system(), kFiveItems);
  std::vector<std::int64_t> documents;
  dataset.scan_documents([&](auto batch) { documents.assign(batch.begin(), batch.end()); });
  EXPECT_THAT(documents, testing::ElementsAre(0, 2, 5));
  EXPECT_EQ(dataset.element_count(), 10);
  EXPECT_THROW(static_cast<void>(dataset.item(5)), InputError);
  EXPECT_THROW(static_cast<void>(dataset.item(-1)), InputError);
}

TEST(IndexedDataset, the_builder_writes_the_committed_bytes) {
  DatasetInMemory memory;
  memory.build_five_items();
  memory.expect_bytes_of(kFiveItems);
  EXPECT_THAT(memory.files.list("d"), testing::ElementsAre("x.bin", "x.idx"));
}

TEST(IndexedDataset, one_call_and_many_and_a_merge_give_the_bytes_of_deepspeed) {
  const std::string golden = std::string(test::kGoldenAnalyses) + "builder/";
  if (!std::filesystem::exists(golden)) GTEST_SKIP() << golden << " is absent";
  DatasetInMemory memory;
  memory.build(IntegerType::U8, [](IndexedDatasetBuilder& builder) {
    for (const auto& item : DatasetItems{{1, 2, 3}, {}, {44, 255}}) builder.add_item(item);
  });
  memory.expect_bytes_of(golden + "three_items");
  memory.build(IntegerType::U8, [](IndexedDatasetBuilder& builder) {
    builder.add_items(std::vector<std::int64_t>{1, 2, 3, 44, 255},
                      std::vector<std::int64_t>{3, 0, 2});
  });
  memory.expect_bytes_of(golden + "three_items");
  const IndexedDataset three(local_file_system(), golden + "three_items");
  memory.build(IntegerType::U8, [&](IndexedDatasetBuilder& builder) {
    builder.add_dataset(three);
    builder.add_dataset(three);
  });
  memory.expect_bytes_of(golden + "merged_twice");
  EXPECT_EQ(items_of(golden + "merged_twice").size(), 6);
  EXPECT_THROW(memory.build(IntegerType::I8, [&](auto& builder) { builder.add_dataset(three); }),
               InputError);
}

TEST(IndexedDataset, many_items_take_one_write) {
  sim::MemoryFileSystem files;
  StagedFiles staged({.files = &files, .directory = "d"});
  IndexedDatasetBuilder builder(staged, "x", IntegerType::U8);
  const std::vector<std::int64_t> ones(1000, 1);
  files.arm(sim::WriteFault::FailedWrite, 1);
  builder.add_items(ones, ones);
  EXPECT_THROW(builder.add_item(ones), EnvironmentError);
}

TEST(IndexedDataset, each_type_holds_its_ends_and_no_more) {
  using enum IntegerType;
  const std::vector<std::tuple<std::int64_t, std::int64_t, IntegerType>> cases = {
      {0, 255, U8},
      {0, 256, U16},
      {0, 65535, U16},
      {0, 65536, U32},
      {0, UINT32_MAX, U32},
      {0, 1LL << 32, U64},
      {-128, 127, I8},
      {-3, 200, I16},
      {-129, 0, I16},
      {-1, 32768, I32},
      {INT32_MIN, INT32_MAX, I32},
      {-1, 1LL << 31, I64},
      {INT64_MIN, INT64_MAX, I64}};
  DatasetInMemory memory;
  for (const auto& [least, most, type] : cases) {
    EXPECT_EQ(fitting_type(least, most), type) << least << " to " << most;
    const std::vector<std::int64_t> ends = {least, most};
    memory.build(type, [&](IndexedDatasetBuilder& builder) { builder.add_item(ends); });
    EXPECT_EQ(items_of("d/x", memory.files), DatasetItems{ends});
  }
  for (const std::int64_t value : {256, -1}) {
    EXPECT_THROW(memory.build(U8,
                              [&](auto& builder) {
                                builder.add_item({&value, 1});
                              }),
                 InputError);
  }
  EXPECT_THROW(memory.build(U8, [](auto& builder) { builder.add_length(1LL << 31); }), InputError);
  EXPECT_THROW(memory.build(U8, [](auto& builder) { builder.add_length(1); }), ShapeError);
  EXPECT_EQ(items_of("d/x", memory.files), (DatasetItems{{INT64_MIN, INT64_MAX}}));
  memory.build(U8, [](auto& /*builder*/) {});
  EXPECT_EQ(items_of("d/x", memory.files), DatasetItems{});
}

TEST(IndexedDataset, a_file_of_any_other_length_is_refused) {
  DatasetInMemory memory;
  memory.build_five_items();
  for (const char* path : {"d/x.idx", "d/x.bin"}) {
    const std::string whole = memory.files.contents(path);
    for (std::size_t size = 0; size < whole.size() + 20; ++size) {
      if (size == whole.size()) continue;
      (memory.files.contents(path) = whole).resize(size);
      EXPECT_THAT([&] { return IndexedDataset(memory.files, "d/x").type(); },
                  testing::ThrowsMessage<InputError>(testing::HasSubstr(path)))
          << size;
    }
    memory.files.contents(path) = whole;
  }
  memory.files.remove("d/x.bin");
  EXPECT_THROW(IndexedDataset(memory.files, "d/x"), InputError);
}

TEST(IndexedDataset, a_changed_bit_of_the_index_is_refused_or_changes_no_item) {
  DatasetInMemory memory;
  memory.build_five_items();
  const DatasetItems items = items_of("d/x", memory.files);
  std::string& index = memory.files.contents("d/x.idx");
  std::int64_t accepted = 0;
  for (std::size_t bit = 0; bit < 8 * index.size(); ++bit) {
    const auto flip = [&] {
      index[bit / 8] = static_cast<char>(index[bit / 8] ^ (1 << (bit % 8)));
    };
    flip();
    try {
      EXPECT_EQ(items_of("d/x", memory.files), items) << "bit " << bit;
      ++accepted;
    } catch (const InputError& error) {
      EXPECT_THAT(error.location().file, testing::StartsWith("d/x."));
    }
    flip();
  }
  EXPECT_EQ(accepted, 3);  // Boundaries that still ascend: 2 as 3 or 0, and 5 as 4.
}

}  // namespace
}  // namespace shardsim::analysis
