#include "shardsim/data/sample_reader.h"

#include <gmock/gmock.h>
#include <zlib.h>

#include <cmath>
#include <filesystem>
#include <set>

#include "shardsim/core/error.h"
#include "shardsim/core/hash.h"
#include "shardsim/data/text.h"
#include "tests/support/scratch_folder.h"

namespace shardsim {
namespace {

using namespace std::string_literals;
using testing::ElementsAre;
using testing::HasSubstr;
using Lines = std::vector<std::string>;

std::vector<Sample> all_samples(SampleReader& reader) {
  std::vector<Sample> samples;
  for (Sample sample; reader.next(sample);) samples.push_back(sample);
  return samples;
}

std::string replaced(std::string text, const std::string& from, const std::string& to) {
  for (auto at = text.find(from); at != std::string::npos; at = text.find(from, at + to.size())) {
    text.replace(at, from.size(), to);
  }
  return text;
}

std::string hashed(const std::string& text) {
  return std::to_string(static_cast<std::int64_t>(hash_text(text)));
}

/// For Latin-1 text.
std::string widened(const std::string& text, int width, bool big_endian) {
  std::string wide;
  for (const char c : text) {
    const std::string zeros(width - 1, '\0');
    wide += big_endian ? zeros + c : c + zeros;
  }
  return wide;
}

/// Counts 260, none, -2 and ones; ids 0x10000a to 0x100022, then none.
std::string criteo_row(const std::string& label) {
  std::string row = label + "260\t\t-2";
  for (int i = 3; i < 13; ++i) row += "\t1";
  for (int i = 0; i < 25; ++i) {
    row += "\t001000"s + "012"[(10 + i) / 16] + "0123456789abcdef"[(10 + i) % 16];
  }
  return row + "\t\n";
}

class DataFile : public testing::Test {
 protected:
  /// Each sample as "label id id+id ...", with _ for what it lacks.
  Lines read(const std::string& text, const Lines& features = {},
             FileFormat format = FileFormat::Guess) {
    SampleReader reader(folder.write("data", text), format);
    if (!features.empty()) reader.select(features);
    Lines lines;
    for (const Sample& sample : all_samples(reader)) {
      lines.push_back(sample.label ? std::to_string(static_cast<int>(*sample.label)) : "_");
      for (const auto& bag : sample.bags) {
        lines.back() += bag.empty() ? " _" : " ";
        for (const auto& id : bag)
          lines.back() += (&id == bag.data() ? "" : "+") + std::to_string(id);
      }
    }
    warnings = reader.warnings();
    return lines;
  }

  std::string refusal(const std::string& text, const Lines& features = {},
                      FileFormat format = FileFormat::Guess) {
    try {
      read(text, features, format);
    } catch (const InputError& error) {
      EXPECT_FALSE(error.remedy().empty());
      return replaced(error.what(), folder.path(), "");
    }
    return "accepted";
  }

  std::string gzipped(const std::string& text) {
    gzFile file = gzopen(folder.path("packed").c_str(), "wb");
    gzwrite(file, text.data(), text.size());
    gzclose(file);
    return test::contents_of(folder.path("packed"));
  }

  test::ScratchFolder folder;
  Lines warnings;
  const std::string ratings = "userId,movieId,rating,timestamp\n1,31,4.0,900\n2,7,3.5,901\n";
  const Lines rated = {"1 1 31", "0 2 7"};
};

TEST_F(DataFile, reads_the_same_however_it_was_saved) {
  const std::string rows = ratings.substr(ratings.find('\n') + 1);
  for (const std::string& text : {ratings,
                                  "\xEF\xBB\xBF" + ratings,
                                  replaced(ratings, "\n", "\r\n"),
                                  replaced(ratings, "\n", "\r"),
                                  replaced(ratings, "\n", "\n\n"),
                                  ratings + "\x1A",
                                  ratings.substr(0, ratings.size() - 1),
                                  "\xFF\xFE" + widened(ratings, 2, false),
                                  "\xFE\xFF" + widened(ratings, 2, true),
                                  widened(ratings, 2, false),
                                  "\xFF\xFE\0\0"s + widened(ratings, 4, false),
                                  gzipped(ratings),
                                  gzipped(ratings.substr(0, 9)) + gzipped(ratings.substr(9)),
                                  replaced(ratings, ",", "\t"),
                                  replaced(ratings, ",", " | "),
                                  replaced(ratings, ",", " "),
                                  replaced(ratings, "\n", ",\n"),
                                  replaced(replaced(ratings, ",", ";"), ".", ","),
                                  "sep=;\n" + replaced(ratings, ",", ";"),
                                  "USER_ID,Movie Id,Rating,Timestamp\n" + rows,
                                  replaced(rows, ",", "::"),
                                  replaced(rows, ",", "\t"),
                                  "rating,\"movie\",user\n4,\"31\",1.0\n3.5, 7 ,2\n"s,
                                  ",user,movie,rating\n0,1,31,4\n1,2,7,3\n"s}) {
    EXPECT_EQ(read(text), rated) << text;
    EXPECT_THAT(warnings, testing::IsEmpty()) << text;
  }
}

TEST_F(DataFile, movielens_is_known_in_each_spelling) {
  for (const char* text :
       {"1\t31\t4\t900\n2\t7\t3\t901\n",    // 100K: u.data
        "1::31::4::900\n2::7::3.5::901\n",  // 1M and 10M: ratings.dat
        "user id | item id | rating | timestamp\n1|31|4|900\n2|7|3|901\n",
        "user_id:token\titem_id:token\trating:float\ttimestamp:float\n1\t31\t4\t900\n2\t7\t3\t901",
        "userID\tmovieID\trating\tdate_day\n1\t31\t4.5\t29\n2\t7\t1\t3\n",
        R"("userId","movieId","rating","timestamp"
1,31,4,2005-04-02 23:53:47
2,7,3.5,2005-04-02 23:31:16
)",
        "1.00e+00 3.10e+01 4.00e+00 9.00e+02\n2.00e+00 7.00e+00 3.50e+00 9.01e+02\n",
        R"({"user_id": "1", "movie_id": "31", "user_rating": 4.0}
              {"user_id": "2", "movie_id": "7", "user_rating": 3.0})"}) {
    EXPECT_EQ(read(text), rated) << text;
    EXPECT_THAT(warnings, testing::IsEmpty()) << text;
    EXPECT_EQ(SampleReader(folder.path("data")).format(), FileFormat::MovieLens) << text;
  }
  EXPECT_THAT(read("1::31::4::900\n", {"timestamp"}), ElementsAre("1 900"));
}

TEST_F(DataFile, a_list_is_a_bag_however_it_was_printed) {
  for (const char* list : {"[1, 20]", "[ 1 20]", "[ 1. 20.]", "[1.0, nan, 20.0]", "['1', '20']",
                           "[\"\"1\"\",20]", "[np.int64(1), np.int64(20)]", "[1\n 20]"}) {
    EXPECT_THAT(read("a,b\n5,\""s + list + "\"\n6,[]\n"), ElementsAre("_ 5 1+20", "_ 6 _")) << list;
  }
  EXPECT_THAT(
      read("a;b\n[New York, it's];[a] or [b]\n"),
      ElementsAre("_ " + hashed("New York") + "+" + hashed("it's") + " " + hashed("[a] or [b]")));
}

TEST_F(DataFile, na_is_no_id_among_numbers_and_an_id_among_words) {
  EXPECT_THAT(read("item,country\n1,DE\nNA,NA\n"),
              ElementsAre("_ 1 " + hashed("DE"), "_ _ " + hashed("NA")));
  EXPECT_THAT(warnings, testing::IsEmpty());
}

TEST_F(DataFile, words_that_only_look_alike_are_one_id_or_warned_of) {
  EXPECT_THAT(read("a,b\n1,New\xC2\xA0York\n", {"b"}), ElementsAre("_ " + hashed("New York")));
  read("a,b\n1,Zu\xCC\x88rich\n");
  EXPECT_THAT(warnings, ElementsAre(HasSubstr(":2: column 2 (\"b\") has accents apart")));
}

TEST_F(DataFile, json_lines_hold_scalars_lists_and_gaps) {
  EXPECT_THAT(
      read(R"({"u": 18446744073709551615, "items": [9007199254740993, -2], "label": true}
                      {"items": [], "u": 12.0, "label": 0}
                      {"u": null, "items": 1.2345678E7, "Label": 1.0}
                      {"u": NaN, "items": ["7", null, 3]}
                      {})"),
      ElementsAre("1 -1 9007199254740993+-2", "0 12 _", "1 _ 12345678", "_ _ 7+3", "_ _ _"));
  EXPECT_THAT(warnings, ElementsAre(HasSubstr(":4: the label is neither 0 nor 1 (2 rows)")));
  EXPECT_THAT(
      read(
          R"({"a": {"b": {"c": "caf\u00e9 {NaN"}, "d": ["x\"]\\,y"]}, "e": [[1], {"f": 2}], "g": 3})",
          {"a.b.c", "a.d", "g"}),
      ElementsAre("_ " + hashed("caf\xC3\xA9 {NaN") + " " + hashed("x\"]\\,y") + " 3"));
  EXPECT_THAT(warnings, ElementsAre(HasSubstr("the file is one object")));
}

TEST_F(DataFile, json_reads_the_same_however_it_was_saved) {
  const std::string first = R"({"a": 1, "b": [2, 3]})";
  const std::string second = R"({"b": 5, "a": 4})";
  const std::string lines = first + "\n" + second + "\n";
  const std::string array = "[" + first + "," + second + "]";
  const std::string array_on_lines = "[\n" + first + ",\n" + second + "\n]\n";
  for (const std::string& text :
       {lines, gzipped(lines), "\xFF\xFE" + widened(replaced(lines, "\n", "\r\n\r\n"), 2, false),
        array, array_on_lines, first + second,
        replaced(replaced(lines, "{", "{\n"), ", ", ",\n")}) {
    EXPECT_THAT(read(text), ElementsAre("_ 1 2+3", "_ 4 5")) << text;
    EXPECT_THAT(warnings, testing::IsEmpty());
  }
  EXPECT_EQ(read("# exported\n" + lines).size(), 2);
  EXPECT_THAT(warnings, ElementsAre(HasSubstr(":1: passed over a comment")));
}

TEST_F(DataFile, a_rare_json_key_is_found_when_asked_for_and_warned_of_when_not) {
  std::string text;
  for (int i = 0; i < 2500; ++i) text += "{\"a\": 1}\n";
  text += R"({"a": 2, "rare": 3})";
  const Lines both = read(text, {"rare", "a"});
  ASSERT_EQ(both.size(), 2501);
  EXPECT_EQ(both.front(), "_ _ 1");
  EXPECT_EQ(both.back(), "_ 3 2");
  EXPECT_EQ(read(text).back(), "_ 2");
  EXPECT_THAT(warnings, ElementsAre(HasSubstr(":2501: passed over keys that the first objects")));
  EXPECT_THAT(refusal(text, {"b"}), HasSubstr(R"(It has "a", "rare".)"));
}

TEST_F(DataFile, json_refusals_name_the_line_and_the_cause) {
  const std::string good = "{\"a\": 1}\n";
  std::string deep;
  for (int i = 0; i < 600; ++i) deep = "{\"a\":" + (i == 0 ? "1" : deep) + "}";
  const std::pair<std::string, std::string> cases[] = {
      {good + "{\"a\": 2,\n" + good, "data:2: an object opens here and is never closed"},
      {good + "{\"a\": \"x\n" + good, "data:2: not valid JSON"},
      {good + "{\n\"a\": 1 2}\n", "data:3: not valid JSON"},
      {"{'a': 1}\n", "data:1: not valid JSON"},
      {good + "7\n", "data:2: \"7\" is not a JSON object"},
      {"[" + good, "data:1: a list opens here and is never closed"},
      {good + R"({"a": 1, "a": 2})", "data:2: the key \"a\" is given twice"},
      {good + R"({"a": [[1], [2]]})", "data:2: the key \"a\" holds"},
      {good + R"({"a": [1, {"b": 2}]})", "not a whole, flat list"},
      {good + R"({"a": [1.2345678901234567e19]})", "has lost digits"},
      {good + R"({"a": {"id": 2}})", "data:2: the key \"a\" holds"},
      {deep, "nested too deep"},
      {"[]", "the file is empty"},
      {"{}", "the objects have no keys"}};
  for (const auto& [text, message] : cases) EXPECT_THAT(refusal(text), HasSubstr(message));
  EXPECT_THAT(refusal(good, {}, FileFormat::Csv), HasSubstr("the file is JSON"));
  EXPECT_THAT(refusal(good, {}, FileFormat::Criteo), HasSubstr("no Criteo columns"));
  EXPECT_THAT(refusal(ratings, {}, FileFormat::JsonLines), HasSubstr("is not a JSON object"));
}

TEST_F(DataFile, criteo_is_known_by_its_names_and_doubted_without_one) {
  std::string object = R"({"label": 1)";
  for (int i = 1; i <= 13; ++i) object += ", \"I" + std::to_string(i) + "\": 2";
  for (int i = 1; i <= 26; ++i) object += ", \"C" + std::to_string(i) + R"(": "000000ff")";
  object += "}\n";
  EXPECT_THAT(read(object + object, {"cat_3"}), ElementsAre("1 255", "1 255"));
  read(replaced(object + object, "C7", "other"));
  EXPECT_THAT(warnings, ElementsAre(HasSubstr("the names are like Criteo's")));
}

TEST(Excerpt, escapes_what_a_terminal_would_obey) {
  EXPECT_EQ(excerpt("a\x1b\xC2\x9B\xE2\x80\xAE\xC3\xA9"), "\"a\\u001b\\u009b\\u202e\xC3\xA9\"");
}

TEST_F(DataFile, lines_and_characters_may_straddle_blocks) {
  std::string text = "a,b\r\n";
  for (int i = 0; i < 20'000; ++i) text += "1,2\r\n";
  for (const std::string& saved : {text, "\xFF\xFE" + widened(text, 2, false)}) {
    EXPECT_EQ(read(saved), Lines(20'000, "_ 1 2"));
  }
  EXPECT_THAT(refusal(text + "3\r\n"), HasSubstr("data:20002: the row has 1 cell"));
}

TEST_F(DataFile, warns_of_each_row_that_it_passes_over) {
  const std::pair<std::string, std::string> cases[] = {
      {"Ratings, 2024\n\n" + ratings, ":1: passed over text above the table (1 row)"},
      {"Ratings,,,\n,,,\n" + ratings, ":1: passed over text above the table (1 row)"},
      {ratings + ",,,\n,,,\n", ":4: passed over a row of empty cells (2 rows)"},
      {ratings + "Total,38,7.5,\n", ":4: passed over a row of totals"},
      {replaced(ratings, "stamp\n", "stamp\nid,id,stars,s\n"), ":2: passed over a row of words"},
      {ratings + "# end\n", ":4: passed over a comment"},
      {ratings + "userId,movieId,rating,timestamp\n", ":4: passed over a repeat of the header"}};
  for (const auto& [text, warning] : cases) {
    EXPECT_EQ(read(text), rated) << text;
    EXPECT_THAT(warnings, ElementsAre(HasSubstr(warning)));
  }
  EXPECT_THAT(read("item\n1\n\n\"\"\n2\n"), ElementsAre("_ 1", "_ _", "_ 2"));
  EXPECT_THAT(warnings, ElementsAre(HasSubstr("1 empty lines")));
}

TEST_F(DataFile, ids_are_patterns_and_other_text_is_hashed) {
  EXPECT_THAT(
      read("a,Click,b\n18446744073709551615,1,\"x,\"\"y\"\"\nz\"\n"
           "-9223372036854775808,false,caf\xE9\n12.0,-1,\n,0,10.100.200.100\n"),
      ElementsAre("1 -1 " + hashed("x,\"y\"\nz"), "0 -9223372036854775808 " + hashed("caf\xC3\xA9"),
                  "0 12 _", "0 _ " + hashed("10.100.200.100")));
  EXPECT_THAT(warnings, testing::IsEmpty());
  EXPECT_THAT(read("item,label\n5,1\nother,7\n"), ElementsAre("1 5", "_ " + hashed("other")));
  EXPECT_THAT(warnings, ElementsAre(HasSubstr(":3: the label is neither 0 nor 1"),
                                    HasSubstr(":3: column 1 (\"item\") has text among")));
}

TEST_F(DataFile, criteo_is_known_by_its_shape) {
  const std::string row = criteo_row("1\t");
  std::string header = "y";
  for (int i = 1; i < 40; ++i) header += "\tf" + std::to_string(i);
  header += "\n";
  const Lines features = {"cat_0", "cat_24", "cat_25"};
  for (const std::string& text : {row, header + row, replaced(row, "\t", ","),
                                  replaced(row, "260", "260.0"), replaced(row, "\n", "\t\n")}) {
    EXPECT_THAT(read(text, features), ElementsAre("1 1048586 1048610 _")) << text;
  }
  EXPECT_THAT(read(criteo_row(""), features), ElementsAre("_ 1048586 1048610 _"));
  EXPECT_THAT(read(header + row, {"F14"}), ElementsAre("1 1048586"));

  SampleReader reader(folder.write("row", row));
  const std::vector<float> dense = all_samples(reader).at(0).dense;
  ASSERT_EQ(dense.size(), 13);
  EXPECT_FLOAT_EQ(dense[0], std::log(261.0F));
  EXPECT_EQ(dense[1], 0);
  EXPECT_EQ(dense[2], 0);
  EXPECT_FLOAT_EQ(dense[12], std::log(2.0F));
}

TEST_F(DataFile, a_damaged_first_sample_is_not_taken_for_a_header_or_a_title) {
  const std::string row = criteo_row("1\t");
  const std::string rest = row + row;
  EXPECT_THAT(refusal(criteo_row("#REF!\t") + rest), HasSubstr(":1: column 1 holds \"#REF!\""));
  EXPECT_THAT(refusal("1\t260\n" + rest), HasSubstr(":1: the row has 2 cells, where 40"));
  EXPECT_THAT(refusal(replaced(criteo_row(""), "260", "x") + criteo_row("")),
              HasSubstr(":1: column 1 holds \"x\", which is not a number"));
}

TEST_F(DataFile, refusals_name_the_line_and_the_cause) {
  const std::string row = criteo_row("1\t");
  const std::string packed = gzipped(ratings);
  const std::pair<std::string, std::string> cases[] = {
      {"", "data: the file is empty"},
      {ratings + "3,4\n", "data:4: the row has 2 cells, where 4 are expected"},
      {ratings + "3,4,5,6,7\n", "data:4: the row has 5 cells"},
      {ratings + "3,4,\x1b[2J,6\n",
       R"(data:4: column 3 ("rating") holds "\u001b[2J", which is not)"},
      {ratings + "3,\"4,5,6\n7,8,1,2\n", "data:4: a quote opens here"},
      {ratings + "3,\"4\"x,5,6\n", "data:4: text follows the closing quote"},
      {ratings + "3,\"1,234\",5,6\n", "may or may not group thousands"},
      {ratings + "3,1.23457E+18,5,6\n", "has lost digits"},
      {row + replaced(row, "260", "1.382"), "data:2: column 2 holds \"1.382\", whose mark"},
      {row + replaced(row, "0010000a", "zebra"), "data:2: column 15 holds \"zebra\""},
      {replaced(row, "\t0010000b", ""), "data:1: the file has no header"},
      {"1,2\n3,4\n", "data:1: the file has no header"},
      {ratings + "3,1.234567890123456768e+18,5,6\n", "has lost digits"},
      {ratings + "3,1.23457E+11,5,6\n", "has lost digits"},
      {"a,b\n1,[1 2 ... 9]\n",
       "data:2: column 2 (\"b\") holds \"[1 2 ... 9]\", which is not a whole"},
      {"PK\x03\x04", "a zip archive"},
      {"a,b\n1,\0\n"s, "data:2: this is not text"},
      {"\xFF\xFE" + widened(ratings, 2, false) + "x", "a broken character"},
      {packed.substr(0, packed.size() - 12), "cut short"}};
  for (const auto& [text, message] : cases) EXPECT_THAT(refusal(text), HasSubstr(message));
  EXPECT_THAT(refusal(ratings, {"item"}),
              HasSubstr("no feature \"item\"\n  It has \"user\", \"movie\"."));
  EXPECT_THAT(refusal("a,a\n1,2\n", {"a"}), HasSubstr("columns 1 and 2 are both named"));
  EXPECT_THAT(refusal("a,b\n1,2\n", {}, FileFormat::MovieLens), HasSubstr("no MovieLens columns"));
  EXPECT_THAT(refusal(ratings, {}, FileFormat::Criteo), HasSubstr("where 40 are expected"));
}

TEST_F(DataFile, an_endless_line_is_refused) {
  EXPECT_THAT(refusal(std::string((16 << 20) + 1, 'x')), HasSubstr("data:1: the line is longer"));
}

TEST_F(DataFile, a_column_can_be_had_as_text) {
  SampleReader reader(folder.write("times", "\n{\"a\": 1, \"At\": \"2024-01-02\"}\n"));
  EXPECT_TRUE(reader.has_column("at"));
  EXPECT_FALSE(reader.has_column("time"));
  reader.select_text("at");
  EXPECT_EQ(all_samples(reader).at(0).text, "2024-01-02");
  EXPECT_EQ(reader.location().line, 2);
}

TEST_F(DataFile, training_can_insist_on_labels) {
  EXPECT_THROW(SampleReader(folder.write("none", "a,b\n1,2\n")).require_labels(), InputError);
  SampleReader reader(folder.write("some", "a,label\n1,\n"));
  reader.require_labels();
  EXPECT_THROW(all_samples(reader), InputError);
}

// The counts come with the files, and were made by other programs.
TEST(RealData, has_its_published_counts) {
  struct Counts {
    std::string file;
    FileFormat format;
    std::string feature;
    std::size_t rows, positives, distinct_ids;
  };
  if (!std::filesystem::exists("../shared/data")) GTEST_SKIP() << "../shared/data is absent";
  for (const Counts& expected :
       {Counts{"criteo-kaggle-train-10k.tsv", FileFormat::Criteo, "cat_25", 10'000, 2182, 1938},
        {"criteo-kaggle-test-10k-nolabel.tsv", FileFormat::Criteo, "cat_0", 10'000, 0, 178},
        {"criteo-kaggle-200-header.csv", FileFormat::Criteo, "cat_2", 200, 49, 171},
        {"avazu-train-9k.csv", FileFormat::Csv, "device_ip", 8999, 1563, 6678},
        {"movielens-latest-small-ratings.csv", FileFormat::MovieLens, "movie", 100'836, 48'580,
         9724}}) {
    SCOPED_TRACE(expected.file);
    SampleReader reader("../shared/data/" + expected.file);
    EXPECT_EQ(reader.format(), expected.format);
    reader.select({expected.feature});
    std::size_t rows = 0;
    std::size_t positives = 0;
    std::set<std::int64_t> ids;
    for (Sample sample; reader.next(sample); ++rows) {
      positives += sample.label == 1.0F ? 1 : 0;
      ids.insert(sample.bags[0].begin(), sample.bags[0].end());
    }
    EXPECT_EQ(rows, expected.rows);
    EXPECT_EQ(positives, expected.positives);
    EXPECT_EQ(ids.size(), expected.distinct_ids);
    EXPECT_THAT(reader.warnings(), testing::IsEmpty());
  }
}

}  // namespace
}  // namespace shardsim
