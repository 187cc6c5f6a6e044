#include "shardsim/readers/sample_reader.h"

#include <fmt/core.h>
#include <gmock/gmock.h>
#include <zlib.h>

#include <cmath>
#include <filesystem>
#include <set>

#include "shardsim/core/error.h"
#include "shardsim/core/hash.h"
#include "shardsim/core/text.h"
#include "tests/support/scratch_folder.h"

namespace shardsim::sim {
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

std::string utf16(const std::string& ascii) {
  std::string wide = "\xFF\xFE";
  for (const char c : ascii) wide += {c, '\0'};
  return wide;
}

void select(SampleReader& reader, const Lines& features) {
  std::vector<FeatureChoice> choices;
  const Lines header = reader.summary().header;
  for (const std::string& name : features) {
    const bool is_weighted = std::ranges::count(header, name + "_weights") > 0;
    choices.push_back({name, is_weighted ? reader.weights_of(name) : ""});
  }
  reader.select(choices);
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
  /// Each sample as "label id id+id*weight ...", with _ for what it lacks.
  Lines read_files(const Lines& paths, const Lines& features = {},
                   FileFormat format = FileFormat::Guess) {
    SampleReader reader(list_data_files(paths), format, options);
    select(reader, features.empty() ? reader.feature_names() : features);
    if (!reader.summary().label.empty()) reader.require_labels();
    reader.select_rows(rows);
    samples = all_samples(reader);
    Lines lines;
    for (const Sample& sample : samples) {
      std::string& line = lines.emplace_back(sample.label ? fmt::format("{}", *sample.label) : "_");
      for (std::size_t f = 0; f < sample.bags.size(); ++f) {
        line += sample.bags[f].empty() ? " _" : " ";
        for (std::size_t i = 0; i < sample.bags[f].size(); ++i) {
          line += fmt::format("{}{}", i == 0 ? "" : "+", sample.bags[f][i]);
          if (!sample.weights[f].empty()) line += fmt::format("*{}", sample.weights[f][i]);
        }
      }
    }
    warnings = reader.warnings();
    summary = reader.summary();
    return lines;
  }

  Lines read(const std::string& text, const Lines& features = {},
             FileFormat format = FileFormat::Guess) {
    return read_files({folder.write("data", text)}, features, format);
  }

  std::string refusal_of_files(const Lines& paths, const Lines& features = {},
                               FileFormat format = FileFormat::Guess) {
    try {
      read_files(paths, features, format);
    } catch (const InputError& error) {
      EXPECT_FALSE(error.remedy().empty());
      return replaced(error.what(), folder.path(), "");
    }
    return "accepted";
  }

  std::string refusal(const std::string& text, const Lines& features = {},
                      FileFormat format = FileFormat::Guess) {
    return refusal_of_files({folder.write("data", text)}, features, format);
  }

  std::string write_part(const std::string& name, const std::string& text) {
    std::filesystem::create_directories(std::filesystem::path(folder.path(name)).parent_path());
    return folder.write(name, text);
  }

  std::string gzipped(const std::string& text) {
    gzFile file = gzopen(folder.path("packed").c_str(), "wb");
    gzwrite(file, text.data(), text.size());
    gzclose(file);
    return test::contents_of(folder.path("packed"));
  }

  test::ScratchFolder folder;
  ColumnOptions options;
  Range rows{0, INT64_MAX};
  std::vector<Sample> samples;
  DataSummary summary;
  Lines warnings;
  const std::string ratings = "userId,movieId,rating,timestamp\n1,31,4.0,900\n2,7,3.5,901\n";
  const Lines rated = {"1 1 31", "0 2 7"};
};

TEST_F(DataFile, reads_the_same_however_it_was_saved) {
  const std::string body = ratings.substr(ratings.find('\n') + 1);
  for (const std::string& text : {ratings,
                                  "\xEF\xBB\xBF" + ratings,
                                  replaced(ratings, "\n", "\r\n"),
                                  replaced(ratings, "\n", "\r"),
                                  replaced(ratings, "\n", "\n\n"),
                                  ratings + "\x1A",
                                  ratings.substr(0, ratings.size() - 1),
                                  gzipped(ratings),
                                  gzipped(ratings.substr(0, 9)) + gzipped(ratings.substr(9)),
                                  replaced(ratings, ",", "\t"),
                                  replaced(ratings, ",", " | "),
                                  replaced(ratings, ",", " "),
                                  replaced(ratings, "\n", ",\n"),
                                  replaced(replaced(ratings, ",", ";"), ".", ","),
                                  "sep=;\n" + replaced(ratings, ",", ";"),
                                  "USER_ID,Movie Id,Rating,Timestamp\n" + body,
                                  replaced(body, ",", "::"),
                                  replaced(body, ",", "\t"),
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
    EXPECT_EQ(read(text, {"user", "movie"}), rated) << text;
    EXPECT_THAT(warnings, testing::IsEmpty()) << text;
    EXPECT_EQ(summary.format, FileFormat::MovieLens) << text;
  }
  EXPECT_THAT(read("1::31::4::900\n", {"timestamp"}), ElementsAre("1 900"));
}

TEST_F(DataFile, a_list_is_a_bag_however_it_was_printed) {
  for (const char* list : {"[1, 20]",
                           "[ 1 20]",
                           "[ 1. 20.]",
                           "[1.0, nan, 20.0]",
                           "['1', '20']",
                           "[\"\"1\"\",20]",
                           "[np.int64(1), np.int64(20)]",
                           "[1\n 20]",
                           "{1,20}",
                           "{1,NULL,20}",
                           "(1, 20)",
                           "c(1, 20)",
                           "array([ 1, 20])",
                           "tensor([1, 20])",
                           "WrappedArray(1, 20)",
                           "1|20",
                           "1^20",
                           "1;20",
                           "1 20",
                           "1, 20",
                           "1|20|",
                           "1\00220"}) {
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

TEST_F(DataFile, na_is_not_lost_where_the_first_rows_are_empty) {
  std::string start = "a,b\n";
  for (int i = 0; i < 1200; ++i) start += "1,\n";
  EXPECT_EQ(read(start + "1,US\n1,NA\n").back(), "_ 1 " + hashed("NA"));
  EXPECT_THAT(refusal(start + "1,NA\n1,US\n"), HasSubstr("data:1203"));
  EXPECT_EQ(read(start + "1,NA\n1,5\n1,NA\n").back(), "_ 1 _");
}

TEST_F(DataFile, stray_quotes_do_not_swallow_rows) {
  EXPECT_THAT(refusal("u\tq\ti\n1\t\"best\t5\n3\t27\"\t7\n4\that\t8\n"),
              HasSubstr("data:2: a quote opens here"));
  EXPECT_THAT(refusal("u,q,i\n1,\"best,5\n2,a,6\n2,b,6\n3,27\",7\n4,hat,8\n"),
              HasSubstr("one row of 4 lines"));
  EXPECT_THAT(read("u\tq\ti\n1\t\"a\nb\"\t5\n2\tc\t6\n", {"i"}), ElementsAre("_ 5", "_ 6"));
  EXPECT_THAT(read("u,q,i\n1,\"a, b\nc, d\",5\n2,e,6\n", {"i"}), ElementsAre("_ 5", "_ 6"));
}

TEST_F(DataFile, a_map_or_a_list_of_pairs_is_no_bag) {
  for (const std::string cell : {"{10: 0.5, 20: 0.3}", "{10:1}", "{10 -> 0.5}", "Map(10 -> 0.5)",
                                 "{a=0.5}", "[(10, 0.5), (20, 0.3)]"}) {
    EXPECT_THAT(refusal("a,b\n1,\"" + cell + "\"\n"), HasSubstr("data:2: column 2")) << cell;
  }
}

TEST_F(DataFile, a_sample_of_words_and_a_label_is_no_header) {
  EXPECT_THAT(refusal("u1,i1,1\nu2,i2,0\n"), HasSubstr("no header"));
  EXPECT_THAT(refusal("ann,i1,1\nann,i2,0\n"), HasSubstr("no header"));
  EXPECT_THAT(read("user,item,0\n1,2,0\n"), ElementsAre("_ 1 2 0"));
}

TEST_F(DataFile, truth_values_and_escapes_are_one_id_however_they_are_spelled) {
  EXPECT_EQ(read("a,b\n1,True\n1,TRUE\n1,true\n"), Lines(3, "_ 1 " + hashed("true")));
  EXPECT_THAT(read(R"(a;b
1;['K\xf6ln', 'K\u00f6ln', '\ud83d\ude00', 'a\\n']
)"),
              ElementsAre(fmt::format("_ 1 {0}+{0}+{1}+{2}", hashed("K\xC3\xB6ln"),
                                      hashed("\xF0\x9F\x98\x80"), hashed("a\\n"))));
}

TEST_F(DataFile, leading_zeros_tell_ids_apart_in_a_text_column) {
  options = {.text_columns = {"b"}};
  EXPECT_THAT(read("a,b\n1,007\n2,7\n"), ElementsAre("_ 1 " + hashed("007"), "_ 2 7"));
}

TEST_F(DataFile, weights_that_only_a_later_file_has_are_refused) {
  SampleReader reader(list_data_files(
      {folder.write("a", "u,h\n1,2\n"), folder.write("b", "u,h,h_weights\n1,2,0.5\n")}));
  reader.select({{"h", reader.weights_of("h")}});
  EXPECT_THAT([&] { all_samples(reader); },
              testing::ThrowsMessage<InputError>(HasSubstr("h_weights")));
}

TEST_F(DataFile, a_missing_dense_value_is_zero_in_a_list_too) {
  options = {.dense = {"x"}};
  read("{\"a\": 1, \"label\": 0}\n{\"a\": 1, \"label\": 0, \"x\": [null, 2, 3]}\n");
  EXPECT_THAT(samples.at(0).dense, ElementsAre(0, 0, 0));
  EXPECT_THAT(samples.at(1).dense, ElementsAre(0, 2, 3));
}

TEST_F(DataFile, one_word_is_one_id_however_unicode_spells_it) {
  EXPECT_THAT(read("a,b\n1,New\xC2\xA0York\n", {"b"}), ElementsAre("_ " + hashed("New York")));
  EXPECT_EQ(read("a,b\n1,Zu\xCC\x88rich\n2,Z\xC3\xBCrich\n", {"b"}),
            Lines(2, "_ " + hashed("Z\xC3\xBCrich")));
  EXPECT_THAT(warnings, testing::IsEmpty());
}

TEST_F(DataFile, joined_ids_are_a_bag) {
  EXPECT_THAT(read("a,b\n1,\"100,200\"\n2,\"10,20,30\"\n3,7\n"),
              ElementsAre("_ 1 100+200", "_ 2 10+20+30", "_ 3 7"));
  EXPECT_EQ(summary.features[1].kind, "integers, joined by \",\"");
  EXPECT_EQ(summary.features[1].id_count, 6);
  EXPECT_EQ(summary.features[1].shortest_bag, 1);
  EXPECT_EQ(summary.features[1].longest_bag, 3);
  EXPECT_THAT(read("hist\n10|20\n20|30|40\n5\n"), ElementsAre("_ 10+20", "_ 20+30+40", "_ 5"));
  EXPECT_THAT(read("a:token\tb:token_seq\n1\tx y\n", {"b"}),
              ElementsAre("_ " + hashed("x") + "+" + hashed("y")));
  EXPECT_THAT(read("a,b\n1,Film Noir|War\n", {"b"}),
              ElementsAre("_ " + hashed("Film Noir") + "+" + hashed("War")));
  EXPECT_THAT(read("a,b\n1,2 | 3\n1,set()\n", {"b"}), ElementsAre("_ 2+3", "_ _"));
  EXPECT_THAT(refusal("a,b\n1,Shoes | Shop\n"), HasSubstr("one id or several"));
  std::string late = "a,b\n";
  for (int i = 0; i < 5000; ++i) late += "1,2\n";
  EXPECT_EQ(read(late + "1,2|3\n").back(), "_ 1 2+3");
}

TEST_F(DataFile, what_may_be_one_id_or_several_is_refused_until_a_key_settles_it) {
  const std::pair<std::string, std::string> cases[] = {
      {"100,200", ","}, {"10,20", ","}, {"100 200", " "}, {"x,y", ","},  {"i1 i2", " "},
      {"x;y", ";"},     {"10/20", "/"}, {"10-20", "-"},   {"10#20", "#"}};
  for (const auto& [cell, mark] : cases) {
    const std::string text = "a,b\n1,7\n2,\"" + cell + "\"\n";
    options = {};
    EXPECT_THAT(refusal(text),
                testing::AllOf(HasSubstr("data:3: column 2 (\"b\")"),
                               HasSubstr("data.bag_separator"), HasSubstr("data.text_columns")))
        << cell;
    options = {.bag_separator = mark};
    read(text);
    EXPECT_EQ(samples.at(1).bags[1].size(), 2) << cell;
    options = {.text_columns = {"b"}};
    EXPECT_THAT(read(text), ElementsAre("_ 1 7", "_ 2 " + hashed(cell)));
  }
}

TEST_F(DataFile, ordinary_text_is_one_id) {
  for (const std::string cell :
       {"New York", "Paris, France", "2017-05-06 12:00:00", "430548_1007", "10.1.2.3",
        "(no genres listed)", "Toy Story (1995)", "1234e567"}) {
    EXPECT_THAT(read("a,b\n1,\"" + cell + "\"\n"), ElementsAre("_ 1 " + hashed(cell)));
  }
}

TEST_F(DataFile, a_date_is_one_id_however_it_is_spelled) {
  const std::vector<Lines> spellings = {
      {"2024-01-31", "2024/1/31", "31.01.2024", "31 Jan 2024", "31-JAN-2024", "Jan 31, 2024",
       "January 31 2024", "2024-01-31 00:00:00.000", "2024-01-31T01:00:00+01:00"},
      {"2024-01-31 23:50:00", "2024-01-31T23:50Z", "31.1.2024 23:50", "31 Jan 2024 11:50 PM"},
      {"2024-01-31 00:00:00.25", "2024-01-31T00:00:00.250000"}};
  for (const Lines& same : spellings) {
    for (const std::string& cell : same)
      EXPECT_THAT(read("a,b\n1,\"" + cell + "\"\n2,NA\n"),
                  ElementsAre("_ 1 " + hashed(same[0]), "_ 2 _"))
          << cell;
  }
  options.text_columns = {"b"};
  EXPECT_THAT(read("a,b\n1,2024/1/31\n"), ElementsAre("_ 1 " + hashed("2024/1/31")));
}

TEST_F(DataFile, a_date_whose_day_or_month_may_come_first_is_refused_unless_it_is_text) {
  for (const std::string cell : {"01/02/2024", "1/31/24", "31-01-2024", "1/2/2024 10:00"}) {
    options.text_columns = {};
    EXPECT_THAT(refusal("a,b\n1," + cell + "\n"), HasSubstr("day or month may come first"));
    options.text_columns = {"b"};
    EXPECT_THAT(read("a,b\n1," + cell + "\n"), ElementsAre("_ 1 " + hashed(cell)));
  }
  options.text_columns = {};
  for (const std::string cell : {"1-2-30", "1/2/3", "40/50/60", "1/2/3000"})
    EXPECT_THAT(read("a,b\n1," + cell + "\n"), ElementsAre("_ 1 " + hashed(cell)));
}

TEST_F(DataFile, full_width_digits_are_digits) {
  EXPECT_THAT(read("a,b,label\n１２,９０|3,１\n7,NA,０\n"), ElementsAre("1 12 90+3", "0 7 _"));
  EXPECT_THAT(refusal("a;b\n1;１,０００\n"), HasSubstr("may or may not group thousands"));
}

TEST_F(DataFile, a_fraction_is_no_id) {
  for (const char* cell : {"3.9", "1|3.9", "[3.9]", "18446744073709551616", "10:0.5|20:0.25"}) {
    EXPECT_THAT(refusal("a,b\n1,"s + cell + "\n"),
                testing::AllOf(HasSubstr("data:2: column 2"), HasSubstr("data.dense")))
        << cell;
  }
  options.dense = {"b", "c"};
  EXPECT_THAT(read("a,b,c\n1,3.5,\"[-1, 2]\"\n", {}), ElementsAre("_ 1"));
  EXPECT_THAT(read("a,b,c,label\n1,3.5,\"[-1, 2]\",1\n2,,\"[0, 4]\",0\n"),
              ElementsAre("1 1", "0 2"));
  EXPECT_THAT(samples[0].dense, ElementsAre(3.5, -1, 2));
  EXPECT_THAT(samples[1].dense, ElementsAre(0, 0, 4));
  EXPECT_THAT(refusal("a,b,c,label\n1,3,\"[1, 2]\",1\n2,3,[4],0\n"), HasSubstr("data:3: column 3"));
}

TEST_F(DataFile, single_quotes_are_no_part_of_an_id) {
  EXPECT_THAT(read("'a','b'\n'1','x'\n", {"a", "b"}), ElementsAre("_ 1 " + hashed("x")));
}

TEST_F(DataFile, weights_go_with_their_ids) {
  for (const char* cells :
       {"[1, 2]\t[0.25, 0.75]", "1|2\t0.25|0.75", "1, 2\t0.25,0.75", "1 2\t0.25 0.75",
        "1|2\t0,25|0,75", "[1, null, 2]\t[0.25, 9, 0.75]", "[null, 1, 2]\t[null, 0.25, 0.75]"}) {
    EXPECT_THAT(read("b\tb_weights\n"s + cells + "\n3\t0,5\n\"\"\t1\n"),
                ElementsAre("_ 1*0.25+2*0.75", "_ 3*0.5", "_ _"))
        << cells;
  }
  for (const char* cells :
       {"[1, 2]\t[0.25]", "[1, null]\t[null, 0.5]", "1\t", "1\t[1, 2]", "1\tx", "1\t1e99"}) {
    EXPECT_THAT(refusal("b\tb_weights\n3\t1\n"s + cells + "\n"),
                testing::AllOf(HasSubstr("data:3: column 1"), HasSubstr("its weights hold")))
        << cells;
  }
}

TEST_F(DataFile, ratings_of_0_and_1_are_the_labels) {
  const std::string header = "user_id,item_id,rating,timestamp\n";
  EXPECT_THAT(read(header + "1,2,0,5\n3,4,1,6\n"), ElementsAre("0 1 2", "1 3 4"));
  EXPECT_THAT(read(header + "1,2,1,5\n3,4,4,6\n"), ElementsAre("0 1 2", "1 3 4"));
  EXPECT_EQ(summary.label, "rating >= 4");
  std::string ones = header;
  for (int i = 0; i < 2000; ++i) ones += "1,2,1,5\n";
  EXPECT_THAT(refusal(ones + "1,2,4,5\n"),
              testing::AllOf(HasSubstr("data:2002"), HasSubstr("data.label_threshold")));
  options.label = "timestamp";
  EXPECT_THAT(refusal(header + "1,2,1,4\n"), HasSubstr("not a label of 0 or 1"));
  EXPECT_THAT(refusal(header + "1,2,1,\n"), HasSubstr("the row has no label"));
  options = {.label_threshold = 7};
  EXPECT_THAT(read(header + "1,2,6,5\n3,4,10,6\n"), ElementsAre("0 1 2", "1 3 4"));
}

TEST_F(DataFile, columns_beyond_movielenss_are_features) {
  EXPECT_THAT(read("user_id,movie_id,rating,timestamp,zip\n1,10,4,5,100\n"),
              ElementsAre("1 1 10 100"));
  EXPECT_THAT(summary.unused, ElementsAre("timestamp"));
}

TEST_F(DataFile, criteo_ids_that_were_renumbered_are_decimal) {
  const auto row_of = [](const std::string& count, const std::string& id) {
    std::string row = "1";
    for (int i = 0; i < 39; ++i) row += "," + (i < 13 ? count : id);
    return row + "\n";
  };
  EXPECT_THAT(read(row_of("3", "37"), {"C3"}), ElementsAre("1 37"));
  EXPECT_THAT(read(row_of("3", "00000037"), {"C3"}), ElementsAre("1 55"));
  const Lines both = {write_part("a", row_of("3", "ff")), write_part("b", row_of("3", "37"))};
  EXPECT_THAT(refusal_of_files(both, {"C3"}), HasSubstr("b:1: column 17 is hexadecimal in one"));
  EXPECT_THAT(refusal_of_files({both[1], both[0]}, {"C3"}), HasSubstr("a:1: column 17 is hex"));
  EXPECT_THAT(read(replaced(row_of("3", "37"), "37\n", "05db9164\n"), {"C3", "C26"}),
              ElementsAre("1 37 98275684"));
  EXPECT_THAT(read(replaced(row_of("3", "10000000"), "10000000\n", "05db9164\n"), {"C3"}),
              ElementsAre("1 268435456"));
  std::string decimal;
  for (int i = 0; i < 1000; ++i) decimal += row_of("3", "37");
  EXPECT_THAT(refusal(decimal + row_of("3", "ff")), HasSubstr("data:1001: column 15 holds \"ff\""));
  EXPECT_THAT(refusal(decimal + row_of("0.5", "37")),
              HasSubstr("data:1001: column 2 holds \"0.5\", a fraction"));
  SampleReader ids_alone(list_data_files({folder.path("data")}));
  select(ids_alone, {"C3"});
  EXPECT_EQ(all_samples(ids_alone).size(), 1001);
  read(row_of("-0.5", "37"));
  EXPECT_EQ(samples[0].dense, std::vector<float>(13, -0.5));
}

TEST_F(DataFile, parts_are_read_in_name_order_and_by_column_name) {
  write_part("t/day=2/part-0.json", "{\"a\": 5}\n");
  write_part("t/day=1/part-1.csv", "B,a\n4,3\n");
  write_part("t/day=1/part-0.csv", "a,b\n1,2\n");
  write_part("t/day=1/part-2.csv", "");
  write_part("t/day=1/.part-0.csv.crc", "crc");
  write_part("t/_SUCCESS", "{}");
  EXPECT_THAT(read_files({folder.path("t")}), ElementsAre("_ 1 2 1", "_ 3 4 1", "_ 5 _ 2"));
  EXPECT_EQ(summary.file_count, 3);
  EXPECT_THAT(read_files({folder.path("t/day=1/*")}, {"b"}), ElementsAre("_ 2", "_ 4"));
  EXPECT_THAT(read_files({folder.path("t/*/part-0*")}, {"day"}), ElementsAre("_ 1", "_ 2"));
  rows = {1, 2};
  EXPECT_THAT(read_files({folder.path("t")}), ElementsAre("_ 3 4 1"));
}

TEST_F(DataFile, parts_without_rows_say_nothing_of_the_columns) {
  write_part("t/part-0.csv.gz", gzipped(""));
  write_part("t/part-1.csv", "userId,movieId,rating,timestamp\n");
  write_part("t/part-2.csv", ratings);
  EXPECT_EQ(read_files({folder.path("t")}), rated);
  write_part("t/part-3.parquet", "");
  EXPECT_THAT(refusal_of_files({folder.path("t")}), HasSubstr("part-3.parquet: the file is empty"));
}

TEST_F(DataFile, parts_that_do_not_match_are_refused) {
  const std::string first = write_part("first", "a,b\n1,2\n");
  EXPECT_THAT(refusal_of_files({first, write_part("less", "a,c\n1,2\n")}, {"b"}),
              HasSubstr("less:1: the file has no column \"b\""));
  EXPECT_THAT(refusal_of_files({first, write_part("more", "a,b,c\n1,2,3\n")}),
              HasSubstr("more:1: the file has a column \"c\""));
  EXPECT_THAT(refusal_of_files({first, folder.path("f*")}), HasSubstr("given twice"));
  EXPECT_THAT(refusal_of_files({folder.path("none*")}), HasSubstr("no data file"));
  EXPECT_THAT(refusal_of_files({first, write_part("about.json", "{\"rows\": 1}")}, {"b"}),
              HasSubstr("none of the first file's columns"));
  EXPECT_THAT(read_files({first, write_part("rest", "3,4\n")}), ElementsAre("_ 1 2", "_ 3 4"));
}

TEST_F(DataFile, a_table_that_keeps_old_rows_is_read_only_by_a_list_of_its_files) {
  for (const char* log : {"_delta_log/0.json", ".hoodie/1.commit", "metadata/v1.metadata.json"}) {
    std::filesystem::remove_all(folder.path("t"));
    write_part("t/"s + log, "{}");
    const std::string part = write_part("t/day=1/0.csv", "a,b\n1,2\n");
    for (const char* path : {"t", "t/day=1", "t/*/*.csv", "**/*.csv"})
      EXPECT_THAT(refusal_of_files({folder.path(path)}), HasSubstr("deleted or replaced")) << path;
    EXPECT_THAT(read_files({part}), ElementsAre("_ 1 2"));
  }
}

TEST_F(DataFile, two_stars_find_files_at_every_depth_but_not_in_hidden_folders) {
  int id = 0;
  for (const char* name : {"0.csv", "_p=1/0.csv", "a/0.csv", "b/c/0.csv", "_temporary/0.csv"})
    write_part("t/"s + name, fmt::format("a,b\n{},0\n", ++id));
  for (const char* path : {"t", "t/**", "t/**/*", "t/**/*.csv"})
    EXPECT_THAT(read_files({folder.path(path)}, {"a"}), ElementsAre("_ 1", "_ 2", "_ 3", "_ 4"));
  EXPECT_THAT(read_files({folder.path("t/*/*.csv")}, {"a"}), ElementsAre("_ 2", "_ 3"));
  EXPECT_THAT(read_files({folder.path("t/_temporary/*")}, {"a"}), ElementsAre("_ 5"));
  EXPECT_THAT(read_files({write_part("t/_SUCCESS", ""), folder.path("t/0.csv")}),
              ElementsAre("_ 1 0"));
  EXPECT_THAT(refusal_of_files({folder.path("t/_SUCCESS"), write_part("u/_SUCCESS", "")}),
              HasSubstr("the file is empty"));
  write_part("t/b/folder.csv/part-0", "a,b\n6,0\n");
  EXPECT_THAT(read_files({folder.path("t/b/**/*.csv")}, {"a"}), ElementsAre("_ 4", "_ 6"));
}

TEST_F(DataFile, a_renamed_json_key_is_not_taken_for_empty_bags) {
  std::string before;
  for (int i = 0; i < 1000; ++i) before += "{\"user\": 1, \"item\": 2}\n";
  const std::string after = "{\"user\": 1, \"sku\": 2}\n";
  const Lines parts = {write_part("a", before), write_part("b", after)};
  EXPECT_THAT(refusal_of_files(parts, {"item"}),
              HasSubstr("b:1: the object has the new key \"sku\" and no \"item\""));
  EXPECT_THAT(refusal(before + after, {"item"}), HasSubstr("data:1001: the object has the new"));
  EXPECT_EQ(read_files(parts, {"user"}).back(), "_ 1");
  EXPECT_EQ(read(before + "{\"user\": 1}", {"item"}).back(), "_ _");
  EXPECT_EQ(read(before + R"({"item": [], "sku": 2})", {"item"}).back(), "_ _");
  EXPECT_EQ(read("{\"user\": 1}\n" + before + after, {"item"}).back(), "_ _");
}

TEST_F(DataFile, only_the_rows_that_are_asked_for_are_counted_or_refused) {
  SampleReader reader(list_data_files({folder.write("data", "a,b\n1,9\n7,-1\n3\n")}));
  reader.select({{.name = "b", .row_count = 10}, {.name = "a", .row_count = 7}});
  reader.select_rows({0, 2});
  EXPECT_EQ(all_samples(reader).size(), 2);
  EXPECT_EQ(reader.summary().features[0].wrapped_count, 1);
  EXPECT_EQ(reader.summary().features[1].wrapped_count, 1);
}

TEST_F(DataFile, json_lines_hold_scalars_lists_and_gaps) {
  EXPECT_THAT(read(R"({"u": 18446744073709551615, "items": [9007199254740993, -2], "label": true}
                      {"items": [], "u": 12.0, "label": 0}
                      {"u": null, "items": 1.2345678E7, "Label": 1.0}
                      {"u": NaN, "items": ["7", null, 3], "label": "no"})"),
              ElementsAre("1 -1 9007199254740993+-2", "0 12 _", "1 _ 12345678", "0 _ 7+3"));
  EXPECT_THAT(read("{\"a\": 1}\n{}\n"), ElementsAre("_ 1", "_ _"));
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
       {lines, gzipped(lines), "\xEF\xBB\xBF" + replaced(lines, "\n", "\r\n\r\n"), array,
        array_on_lines, first + second, replaced(replaced(lines, "{", "{\n"), ", ", ",\n")}) {
    EXPECT_THAT(read(text), ElementsAre("_ 1 2+3", "_ 4 5")) << text;
    EXPECT_THAT(warnings, testing::IsEmpty());
  }
  EXPECT_EQ(read("# exported\n" + lines).size(), 2);
  EXPECT_THAT(warnings, ElementsAre(HasSubstr(":1: skipped a comment")));
}

TEST_F(DataFile, a_rare_json_key_is_found_when_asked_for_and_refused_when_all_are) {
  std::string text;
  for (int i = 0; i < 2500; ++i) text += "{\"a\": 1}\n";
  text += R"({"a": 2, "rare": 3})";
  const Lines both = read(text, {"rare", "a"});
  ASSERT_EQ(both.size(), 2501);
  EXPECT_EQ(both.front(), "_ _ 1");
  EXPECT_EQ(both.back(), "_ 3 2");
  EXPECT_EQ(read(text, {"a"}).back(), "_ 2");
  EXPECT_THAT(refusal(text), HasSubstr("data:2501: the key \"rare\" first appears here"));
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

TEST_F(DataFile, lines_may_straddle_blocks) {
  std::string text = "a,b\r\n";
  for (int i = 0; i < 120'000; ++i) text += "1,2\r\n";
  EXPECT_EQ(read(text), Lines(120'000, "_ 1 2"));
  EXPECT_THAT(refusal(text + "3\r\n"), HasSubstr("data:120002: the row has 1 cell"));
}

TEST_F(DataFile, warns_of_each_row_that_it_skips) {
  const std::pair<std::string, std::string> cases[] = {
      {"Ratings, 2024\n\n" + ratings, ":1: skipped text above the table (1 row)"},
      {"Ratings,,,\n,,,\n" + ratings, ":1: skipped text above the table (1 row)"},
      {ratings + ",,,\n,,,\n", ":4: skipped a row of empty cells (2 rows)"},
      {ratings + "Total,38,7.5,\n", ":4: skipped a row of totals"},
      {replaced(ratings, "stamp\n", "stamp\nid,id,stars,s\n"), ":2: skipped a row of words"},
      {ratings + "# end\n", ":4: skipped a comment"},
      {ratings + "```\n", ":4: skipped a comment"},
      {replaced(ratings, "stamp\n", "stamp\n-,-,-,s\n"), ":2: skipped a row of words"},
      {ratings + "userId,movieId,rating,timestamp\n", ":4: skipped a repeat of the header"}};
  for (const auto& [text, warning] : cases) {
    EXPECT_EQ(read(text), rated) << text;
    EXPECT_THAT(warnings, ElementsAre(HasSubstr(warning)));
  }
  EXPECT_THAT(read("item\n1\n\n\"\"\n2\n"), ElementsAre("_ 1", "_ _", "_ 2"));
  EXPECT_THAT(warnings, ElementsAre(HasSubstr(":3: skipped an empty line")));
}

TEST_F(DataFile, ids_are_patterns_and_other_text_is_hashed) {
  EXPECT_THAT(
      read("a,Click,b\n18446744073709551615,1,\"x,\"\"y\"\"\nz\"\n"
           "-9223372036854775808,false,caf\xC3\xA9\n12.0,-1,\n,0,10.100.200.100\n"),
      ElementsAre("1 -1 " + hashed("x,\"y\"\nz"), "0 -9223372036854775808 " + hashed("caf\xC3\xA9"),
                  "0 12 _", "0 _ " + hashed("10.100.200.100")));
  EXPECT_THAT(warnings, testing::IsEmpty());
  EXPECT_THAT(read("item,b\n5,1\nother,7\n"), ElementsAre("_ 5 1", "_ " + hashed("other") + " 7"));
  EXPECT_THAT(warnings, ElementsAre(HasSubstr(":3: column 1 (\"item\") has text among")));
}

TEST_F(DataFile, criteo_is_known_by_its_shape) {
  const std::string row = criteo_row("1\t");
  std::string header = "y";
  for (int i = 1; i < 40; ++i) header += "\tf" + std::to_string(i);
  header += "\n";
  const Lines features = {"cat_0", "cat_24", "cat_25"};
  for (const std::string& text :
       {row, header + row, replaced(row, "\t", ","), replaced(row, "260", "260.0"),
        criteo_row("1.00E+00\t"), replaced(row, "\n", "\t\n")}) {
    EXPECT_THAT(read(text, features), ElementsAre("1 1048586 1048610 _")) << text;
  }
  EXPECT_THAT(read(criteo_row(""), features), ElementsAre("_ 1048586 1048610 _"));
  EXPECT_THAT(read(header + row, {"F14"}), ElementsAre("1 1048586"));

  const std::vector<float> dense = samples.at(0).dense;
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
      {row + replaced(row, "-2", "(2)"), "data:2: column 4 holds \"(2)\", which is not a number"},
      {"a,b\n1,7\n2,$7\n", "data:3: column 2 (\"b\") holds \"$7\", unlike the cells before"},
      {ratings + "3,1.234567890123456768e+18,5,6\n", "has lost digits"},
      {ratings + "3,1.23457E+11,5,6\n", "has lost digits"},
      {"a,b\n1,[1 2 ... 9]\n",
       "data:2: column 2 (\"b\") holds \"[1 2 ... 9]\", which is not a whole"},
      {"PK\x03\x04", "zip data is cut short"},
      {"a,b\n1,\0\n"s, "data:2: this is not UTF-8 text"},
      {utf16(ratings), "iconv -f UTF-16 -t UTF-8"},
      {ratings + "caf\xE9,1,2,3\n", "data:4: this is not UTF-8 text"},
      {packed.substr(0, packed.size() - 12), "cut short"}};
  for (const auto& [text, message] : cases) EXPECT_THAT(refusal(text), HasSubstr(message));
  EXPECT_THAT(refusal(ratings, {"item"}),
              HasSubstr("no feature \"item\"\n  It has \"user\", \"movie\", \"rating\""));
  EXPECT_THAT(refusal("a,a\n1,2\n", {"a"}), HasSubstr("columns 1 and 2 are both named"));
  EXPECT_THAT(refusal("a,b\n1,2\n", {}, FileFormat::MovieLens), HasSubstr("no MovieLens columns"));
  EXPECT_THAT(refusal(ratings, {}, FileFormat::Criteo), HasSubstr("where 40 are expected"));
}

TEST_F(DataFile, an_endless_line_is_refused) {
  EXPECT_THAT(refusal(std::string((16 << 20) + 1, 'x')), HasSubstr("data:1: the line is longer"));
}

TEST_F(DataFile, a_column_can_be_had_as_text) {
  SampleReader reader(
      list_data_files({folder.write("times", "\n{\"a\": 1, \"At\": \"2024-01-02\"}\n")}));
  EXPECT_EQ(reader.name_of_column("at"), "At");
  EXPECT_FALSE(reader.name_of_column("time"));
  reader.select_text("at");
  Sample sample;
  ASSERT_TRUE(reader.next(sample));
  EXPECT_EQ(sample.text, "2024-01-02");
  EXPECT_EQ(reader.location().line, 2);
}

TEST_F(DataFile, training_can_insist_on_labels) {
  SampleReader reader(list_data_files({folder.write("none", "a,b\n1,2\n")}));
  EXPECT_THROW(reader.require_labels(), InputError);
  for (const char* label : {"", "7", "0.5", "[0 1]"}) {
    EXPECT_THAT(refusal("a,label\n1,"s + label + "\n"), HasSubstr("data:2: column 2")) << label;
  }
  options.label = "b";
  EXPECT_THAT(read("a,b\n5,1\n"), ElementsAre("1 5"));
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
    SampleReader reader(list_data_files({"../shared/data/" + expected.file}));
    EXPECT_EQ(reader.format(), expected.format);
    select(reader, {expected.feature});
    if (expected.positives > 0) reader.require_labels();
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
}  // namespace shardsim::sim
