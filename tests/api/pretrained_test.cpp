#include "shardsim/checkpoint/pretrained.h"
#include "shardsim/core/names.h"

#include <limits>

#include "shardsim/checkpoint/matrix_header.h"
#include "shardsim/os/format_error.h"
#include "shardsim/runtime/memory_file_system.h"
#include "tests/api/api_support.h"

namespace shardsim::test {
namespace {

std::string npy_of(const std::string& header, const std::vector<float>& values) {
  return std::string("\x93NUMPY\1\0", 8) + static_cast<char>(header.size()) + '\0' + header +
         std::string(reinterpret_cast<const char*>(values.data()), values.size() * sizeof(float));
}

std::string replaced(std::string text, const std::string& from, const std::string& to) {
  return text.replace(text.find(from), from.size(), to);
}

TEST(Pretrained, reads_what_numpy_and_safetensors_wrote_under_every_plan) {
  const std::vector<std::pair<std::string, std::string>> sources = {
      {"f2.npy", ""},
      {"f4.npy", ""},
      {"f8.npy", ""},
      {"f2_big_endian.npy", ""},
      {"f4_big_endian.npy", ""},
      {"f4_fortran.npy", ""},
      {"f8_big_endian_fortran.npy", ""},
      {"version2.npy", ""},
      {"version3.npy", ""},
      {"several.safetensors", "f2"},
      {"several.safetensors", "f4"},
      {"several.safetensors", "f8"},
      {"bf16.safetensors", ""}};
  std::vector<TableConfig> configs;
  for (int type = 0; type < count_of(names_of<ShardingType>()); ++type) {
    configs.push_back(seven_by_eight(static_cast<ShardingType>(type), std::to_string(type)));
    configs.back().data_type = type % 2 == 0 ? Precision::Fp32 : Precision::Fp16;
    configs.back().storage = type % 3 == 0 ? RowStorage::Flat : RowStorage::Sparse;
  }
  for (const auto& source : sources) {
    const auto program = [&](sim::RankContext& rank) {
      const int host_size = rank.communicator().size() == 1 ? 1 : 2;
      EmbeddingCollection tables({.tables = configs}, rank.communicator(), rank.device(),
                                 {.local_world_size = host_size});
      for (const TableConfig& table : configs) {
        tables.load_weights(table.name, kMatrices + source.first, source.second);
      }
      for (const Vectors& output : tables.forward(each_row(), false)) {
        EXPECT_EQ(output.values, written_matrix());
      }
    };
    EXPECT_TRUE(sim::ranks_pass(program, {{1, 4, 6}, 1})) << source.first;
  }
}

TEST(Pretrained, a_rank_reads_the_header_and_its_own_elements_and_no_other_byte) {
  constexpr std::int64_t kMatrixBytes = std::int64_t{7} * 8 * 4;
  const std::vector<std::pair<ShardingType, std::vector<std::int64_t>>> elements_by_rank = {
      {ShardingType::RowWise, {16, 16, 16, 8, 0}},
      {ShardingType::ColumnWise, {0, 28, 0, 28, 0}},
      {ShardingType::DataParallel, {56, 56, 56, 56, 56}}};
  for (const std::string name : {"f4.npy", "f4_fortran.npy", "bf16.safetensors"}) {
    const std::string bytes = contents_of(kMatrices + name);
    const std::int64_t element_bytes = name.starts_with("f4") ? 4 : 2;
    const std::int64_t header_bytes = count_of(bytes) - kMatrixBytes / 4 * element_bytes;
    for (const auto& plan : elements_by_rank) {
      TableConfig table = seven_by_eight(plan.first);
      if (plan.first == ShardingType::ColumnWise) table.ranks = {1, 3};
      const auto program = [&](sim::RankContext& rank) {
        sim::MemoryFileSystem files;
        files.create("w")->write(bytes);
        const auto main = rank.device().create_stream("main");
        ShardedEmbeddings embeddings({.tables = {table}}, rank.communicator(), *main);
        load_pretrained(*main, rank.communicator(), {&files, "w"}, embeddings, 0);
        const std::int64_t own = plan.second[rank.communicator().rank()];
        EXPECT_EQ(files.bytes_read(), own == 0 ? 0 : header_bytes + own * element_bytes) << name;
      };
      EXPECT_TRUE(sim::ranks_pass(program, {{5}, 1}));
    }
  }
}

TEST(Pretrained, a_shard_of_several_chunks_gets_every_row_in_either_order) {
  constexpr std::int64_t kRows = 600;
  constexpr std::int64_t kWidth = 1024;
  const ScratchFolder folder;
  std::vector<float> by_row(kRows * kWidth);
  std::iota(by_row.begin(), by_row.end(), 0.0F);
  std::vector<float> by_column(by_row.size());
  for (std::int64_t i = 0; i < kRows * kWidth; ++i) {
    by_column[i % kWidth * kRows + i / kWidth] = by_row[i];
  }
  const std::string start = "{'descr':'<f4','shape':(600,1024),'fortran_order':";
  for (const auto& bytes : {npy_of(start + "False}", by_row), npy_of(start + "True}", by_column)}) {
    EmbeddingCollection tables(
        {.tables = {{.name = "id", .num_embeddings = kRows, .embedding_dim = kWidth}}});
    tables.load_weights("id", folder.write("w", bytes));
    EXPECT_TRUE(tables.forward(each_row(kRows), false).at(0).values == by_row);
  }
}

TEST(Pretrained, refuses_a_bad_file_by_name_and_leaves_the_table_as_it_was) {
  const auto file = [](const char* name) { return contents_of(kMatrices + name); };
  const std::string npy = file("f4.npy");
  const std::string several = file("several.safetensors");
  const std::vector<std::array<std::string, 3>> cases = {
      {"", "", "it is empty"},
      {"version https://git-lfs", "", "neither a .npy nor a safetensors"},
      {file("archive.npz"), "", "zip archive"},
      {file("integers.npy"), "", "its elements are \"<i2\""},
      {file("records.npy"), "", "records"},
      {file("vector.npy"), "", "1 dimension,"},
      {npy, "weight", "without a name"},
      {npy.substr(0, npy.size() - 1), "", "223 bytes follow a header that promises 224"},
      {replaced(npy, "(7, 8)", "(8, 7)"), "", "is 8 x 7, and the table is 7 x 8"},
      {replaced(npy, "NUMPY\1", "NUMPY\4"), "", "version is 4.0"},
      {npy_of("{'descr':'<f4','fortran_order':False,'shape':(4611686018427387904,4)}", {}), "",
       "shape is impossible"},
      {several, "", R"(no tensor was named, and it holds "empty", "f2", "f4")"},
      {several, "weight", "no tensor \"weight\", only"},
      {several, "mask", "its elements are \"BOOL\""},
      {several, "scalar", "0 dimensions"},
      {several + "x", "f4", "bytes follow its last tensor"},
      {several.substr(0, several.size() - 1), "f4", "cut short"},
      {replaced(several, "[0,448]", "[0,449]"), "f4", "overlap or leave a gap"},
      {replaced(several, "\"F64\"", "\"F32\""), "f8", "do not match its shape"}};
  const ScratchFolder folder;
  EmbeddingCollection tables({.tables = {seven_by_eight()}});
  const std::vector<float> before = rows_of(tables);
  for (const auto& bad : cases) {
    const auto load = [&] { tables.load_weights("t", folder.write("w", bad[0]), bad[1]); };
    EXPECT_THAT(load, is_refused_with(bad[2]));
    EXPECT_THAT(load, is_refused_with(folder.path("w") + ": rank 0 cannot start table \"t\""));
  }
  for (const std::string& whole : {npy, file("bf16.safetensors")}) {
    for (std::size_t size = 1; size < whole.size(); ++size) {
      EXPECT_THAT([&] { tables.load_weights("t", folder.write("w", whole.substr(0, size))); },
                  is_refused_with("cut short"));
    }
  }
  EXPECT_THAT([&] { tables.load_weights("t", folder.path()); }, is_refused_with("no such file"));
  EXPECT_THAT([&] { tables.load_weights("u", "w"); }, is_refused_with("Choose from: t."));
  EXPECT_EQ(rows_of(tables), before);
}

TEST(Pretrained, takes_any_spelling_of_the_dictionary_and_nothing_else) {
  for (const char* text : {"{'descr': '<f4', 'fortran_order': True, 'shape': (3L, 2L), }  \n",
                           "{\"shape\":(3,2,),\n\"fortran_order\" :True,\"descr\":\"<f4\"}"}) {
    const io::NpyHeader header = io::parse_npy_header(text);
    EXPECT_EQ(header.descr, "<f4");
    EXPECT_TRUE(header.fortran_order);
    EXPECT_EQ(header.shape, (std::vector<std::int64_t>{3, 2}));
  }
  const std::string good = "{'descr':'<f4','fortran_order':True,'shape':(3,2)}";
  for (const std::string& text :
       {good + "x", replaced(good, "3", "-3"), replaced(good, "3", "99999999999999999999"),
        replaced(good, "True", "1"), replaced(good, "'descr':'<f4',", ""),
        replaced(good, "}", ",'shape':(1,)}"), replaced(good, "}", ",'more':(1,)}")}) {
    EXPECT_THROW(static_cast<void>(io::parse_npy_header(text)), io::FormatError) << text;
  }
}

TEST(Pretrained, names_a_value_that_the_table_cannot_hold_and_serves_no_half_loaded_table) {
  const ScratchFolder folder;
  TableConfig table = seven_by_eight();
  table.data_type = Precision::Fp16;
  EmbeddingCollection tables({.tables = {table}});
  for (const float value : {70000.0F, std::numeric_limits<float>::quiet_NaN()}) {
    std::vector<float> values = written_matrix();
    values[43] = value;
    const std::string path =
        folder.write("w", npy_of("{'descr':'<f4','fortran_order':False,'shape':(7,8)}", values));
    EXPECT_THAT([&] { tables.load_weights("t", path); }, is_refused_with("row 5, column 3 is"));
    EXPECT_THAT([&] { return rows_of(tables); }, is_refused_with("failed to load"));
    EXPECT_THAT([&] { tables.save(folder.path("saved")); }, is_refused_with("failed to load"));
  }
  tables.load_weights("t", kMatrices + "f4.npy");
  EXPECT_EQ(rows_of(tables), written_matrix());
}

TEST(Pretrained, one_ranks_bad_file_ends_the_call_on_all_with_its_error) {
  EXPECT_TRUE(sim::ranks_pass(
      [](sim::RankContext& rank) {
        EmbeddingCollection tables({.tables = {seven_by_eight()}}, rank.communicator(),
                                   rank.device());
        const std::vector<float> before = rows_of(tables);
        const char* name = rank.communicator().rank() == 2 ? "integers.npy" : "f4.npy";
        EXPECT_THAT([&] { tables.load_weights("t", kMatrices + name); },
                    is_refused_with("integers.npy: rank 2 cannot start"));
        EXPECT_EQ(rows_of(tables), before);
      },
      {{3, 4, 8}}));
}

TEST(Pretrained, zeroes_the_optimizer_state) {
  TableConfig table = seven_by_eight();
  table.optimizer = {.type = OptimizerType::Adagrad, .learning_rate = 1};
  EmbeddingCollection tables({.tables = {table}});
  train_each_row(tables);
  tables.load_weights("t", kMatrices + "f4.npy");
  train_each_row(tables);
  EXPECT_EQ(rows_of(tables), written_matrix_less(1));
}

TEST(Pretrained, refuses_a_table_whose_rows_have_no_fixed_ids) {
  TableConfig table = seven_by_eight();
  table.managed_collision.emplace();
  EmbeddingCollection tables({.tables = {table}});
  EXPECT_THAT([&] { tables.load_weights("t", kMatrices + "f4.npy"); },
              is_refused_with("managed collision"));
}

}  // namespace
}  // namespace shardsim::test
