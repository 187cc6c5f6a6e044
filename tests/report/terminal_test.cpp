#include <gmock/gmock.h>

#include <sstream>

#include "shardsim/core/text.h"
#include "shardsim/report/shard_map.h"
#include "shardsim/report/terminal.h"

namespace shardsim::sim {
namespace {

using testing::ContainsRegex;
using testing::HasSubstr;
using testing::Not;

std::vector<std::string> lines_of(const std::string& text) {
  std::istringstream stream(text);
  std::vector<std::string> lines;
  for (std::string line; std::getline(stream, line);) lines.push_back(line);
  return lines;
}

std::int64_t lines_with(const std::string& text, const std::string& part) {
  return std::ranges::count_if(
      lines_of(text), [&](const std::string& line) { return line.find(part) != line.npos; });
}

void expect_fits_a_page(const std::string& text) {
  for (const std::string& line : lines_of(text)) EXPECT_LE(display_width(line), 100) << line;
}

TEST(Text, escapes_what_a_terminal_would_obey_and_nothing_else) {
  EXPECT_EQ(printable("größe 商品 \\"), "größe 商品 \\");
  EXPECT_EQ(printable("a\033[2J\n\x7f"), "a\\x1b[2J\\x0a\\x7f");
  EXPECT_EQ(printable("\xc2\x9b"), "\\xc2\\x9b");           // A one-character escape sequence.
  EXPECT_EQ(printable("\xe2\x80\xae"), "\\xe2\\x80\\xae");  // Right-to-left override.
  EXPECT_EQ(printable("\xff\xc0\xaf\xed\xa0\x80\xe2\x82"),
            "\\xff\\xc0\\xaf\\xed\\xa0\\x80\\xe2\\x82");
  EXPECT_EQ(display_width("a商品é"), 6);
}

TEST(Text, spells_numbers_for_people) {
  EXPECT_EQ(as_ranges({8, 1, 2, 3, 3, 7, 5}), "1..3,5,7,8");
  EXPECT_EQ(with_commas(999), "999");
  EXPECT_EQ(with_commas(-123456), "-123,456");
  EXPECT_EQ(with_commas(1000000), "1,000,000");
  EXPECT_EQ(as_bytes(3LL << 29), "1.5 GiB");
  EXPECT_EQ(as_bytes(INT64_MAX), "8.0 EiB");
}

TEST(Page, paints_only_when_asked) {
  for (const bool colour : {false, true}) {
    Page page({.colour = colour});
    page.line({{"ok", Tone::Good}, {" \033[31m"}});
    EXPECT_EQ(page.text(), colour ? "\033[32mok\033[0m \\x1b[31m\n" : "ok \\x1b[31m\n");
  }
}

TableSummary table_with_rows(const std::vector<std::int64_t>& rows) {
  TableSummary table{.name = "item", .global_size = {0, 64}};
  for (const std::int64_t count : rows) {
    const auto rank = static_cast<Rank>(table.shards.size());
    table.shards.push_back({rank, {table.global_size[0], 0}, {count, 64}});
    table.global_size[0] += count;
  }
  return table;
}

std::string map_of(const TableSummary& table, std::int32_t world_size) {
  Page page({});
  add_shard_map(page, {&table, 1}, world_size);
  return page.text();
}

TEST(ShardMap, bars_are_in_proportion) {
  EXPECT_THAT(map_of(table_with_rows({800, 400, 1, 0}), 4), HasSubstr("███ ▄▄▄ ▁▁▁ ···"));
}

TEST(ShardMap, tells_equal_shards_once) {
  std::vector<std::int64_t> rows(128, 312'501);
  rows.back() = 312'374;
  const std::string map = map_of(table_with_rows(rows), 128);
  EXPECT_THAT(map, HasSubstr("ranks 0..126: 312501 rows"));
  EXPECT_THAT(map, HasSubstr("rank 127: 312374 rows"));
  EXPECT_LE(lines_of(map).size(), 3);
  expect_fits_a_page(map);
}

TEST(ShardMap, shows_slots_and_who_disagrees_on_them) {
  TableSummary table = table_with_rows({2046, 2045});
  table.zch_sizes = {1535, 1534};
  table.published_zch_sizes = {3070, 3068};
  const std::string map = map_of(table, 2);
  EXPECT_THAT(map, HasSubstr("rank 1: 2045 = 1534 ZCH + 511 fallback"));
  EXPECT_THAT(map, HasSubstr("rank 0 publishes 3070"));
  EXPECT_THAT(map, HasSubstr("rank 1 publishes 3068"));
}

TEST(ShardMap, draws_an_illegal_layout_as_it_was_published) {
  TableSummary table = table_with_rows({5, -3});
  table.shards.push_back({99, {0, 0}, {7, 64}});
  const std::string map = map_of(table, 2);
  EXPECT_THAT(map, HasSubstr("rank 1: -3 rows"));
  EXPECT_THAT(map, HasSubstr("rank 99: 7 rows"));
}

// Worlds 1 to `last`, of which those that `fails` picks have a finding.
std::string sweep_text(std::int32_t last, bool (*fails)(std::int32_t)) {
  RunReport report{.scenario = "s.toml"};
  for (std::int32_t size = 1; size <= last; ++size) {
    RunResult result{.world_size = size, .backend = "sim", .device = "cpu", .simd = "AVX2"};
    result.ok = !fails(size);
    result.verdict.checks = {{"exact-cover", result.ok ? CheckStatus::Pass : CheckStatus::Fail, 10},
                             {"reference-update", CheckStatus::Pass, 6000, 3000, 2000, 1000},
                             {.name = "read-only", .reason = "no step evaluates"}};
    result.verdict.warnings = {{"skewed-routing", "one rank gets most ids"}};
    if (!result.ok) result.verdict.findings = {{"exact-cover", "a gap at " + std::to_string(size)}};
    report.worlds.push_back({.result = result, .replay = {"run", "my s.toml"}});
  }
  Page page({});
  add_run_report(page, document_of(report, /*lists_tables=*/false), "./shardsim");
  return page.text();
}

TEST(RunReport, a_short_sweep_has_a_column_per_world) {
  const std::string text = sweep_text(3, [](std::int32_t size) { return size == 2; });
  EXPECT_THAT(text, HasSubstr("backend sim, device cpu, SIMD AVX2"));
  EXPECT_THAT(text, ContainsRegex("exact-cover +✓  ✗  ✓ +30\n"));
  EXPECT_THAT(text, ContainsRegex("reference-update +✓  ✓  ✓ +18,000 +9,000 +6,000 +3,000\n"));
  EXPECT_THAT(text, ContainsRegex("read-only +-  -  -  no step evaluates\n"));
  EXPECT_THAT(text, HasSubstr("replay: ./shardsim run 'my s.toml'\n"));
  EXPECT_THAT(lines_of(text).back(), HasSubstr("FAIL on 1 of 3 world sizes: exact-cover"));
}

TEST(RunReport, a_long_sweep_that_passes_has_one_column) {
  const std::string text = sweep_text(128, [](std::int32_t) { return false; });
  EXPECT_THAT(text, ContainsRegex("ranks +1..128 +compared"));
  EXPECT_THAT(text, Not(HasSubstr("Findings")));
  EXPECT_EQ(lines_with(text, "one rank gets most ids"), 1);
  EXPECT_THAT(lines_of(text).back(), HasSubstr("PASS on 1..128 ranks"));
}

TEST(RunReport, a_finding_on_many_worlds_is_told_once) {
  const std::string text = sweep_text(128, [](std::int32_t size) { return size % 2 == 0; });
  EXPECT_EQ(lines_with(text, "a gap at"), 1);
  EXPECT_THAT(text, HasSubstr("likewise on 4, 6, 8,"));
  EXPECT_THAT(text, ContainsRegex("exact-cover +✓ +✗ +1,280\n"));
  EXPECT_LT(lines_of(text).size(), 35);
  expect_fits_a_page(text);
}

}  // namespace
}  // namespace shardsim::sim
