#include <gmock/gmock.h>

#include "shardsim/scenario/format/document.h"

namespace shardsim::sim {
namespace {

auto refuses_with(const char* words) {
  return testing::ThrowsMessage<InputError>(testing::HasSubstr(words));
}

auto reading(const std::string& text) {
  return [text] { return read_toml(text, "a.toml"); };
}

TEST(TomlScreen, a_letter_beyond_ascii_needs_quotes) {
  EXPECT_THAT(reading("a = 1\nb = é"),
              refuses_with("a.toml:2: not valid TOML: \"é\" (U+00E9) stands outside quotes"));
  EXPECT_THAT(reading("a = '''x'''''\nключ = 1"), refuses_with("a.toml:2: not valid TOML: \"к\""));
  EXPECT_THAT(reading("a = [{}, 1.'é']"), refuses_with("outside quotes"));
  EXPECT_THAT(reading("a = “x”"), refuses_with("straight quotes"));
  EXPECT_THAT(reading("a = \"\"\"\\é\"\"\""), refuses_with("after a backslash"));
  EXPECT_THAT(reading("a = \xFF"), refuses_with("not UTF-8"));
}

TEST(TomlScreen, strings_and_comments_keep_any_letter) {
  const std::vector<std::pair<std::string, std::string>> texts = {
      {"\xEF\xBB\xBF'é' = 'é\\' # é '", "é\\"},
      {R"(a = "\"é")", "\"é"},
      {"a = '''\né''é'''''", "é''é''"},
      {"a = \"\"\"é\\ \n  é\\\"\"\"é\"\"\"\"", "éé\"\"\"é\""}};
  for (const auto& [text, value] : texts) {
    EXPECT_EQ(read_toml(text, "a.toml").children.at(0).text, value) << text;
  }
}

TEST(TomlScreen, a_dotted_key_may_be_quoted_wherever_it_stands) {
  const Node document =
      read_toml("a = [1.5,\n {b.'é' = [2], c.'é' = 3}]\nd.'é' = 4\n[e.'é']", "a.toml");
  EXPECT_EQ(write_toml_value(document.children.at(0).children.at(1).children.at(1).children.at(0)),
            "3");
  EXPECT_EQ(document.children.at(2).children.at(0).key, "é");
}

TEST(TomlScreen, an_endless_key_cannot_hide_behind_a_long_string) {
  std::string key = "b";
  for (int i = 0; i < 1'000'000; ++i) key += ".b";
  EXPECT_THAT(reading("a = {x = '''\n''', " + key + " = 1}"),
              refuses_with("a.toml:2: values are nested"));
}

}  // namespace
}  // namespace shardsim::sim
