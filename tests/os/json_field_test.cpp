#include "shardsim/os/json_field.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <nlohmann/json.hpp>

#include "shardsim/os/format_error.h"

namespace shardsim::io {
namespace {

constexpr const char* kFieldDocument = R"({"a": {"sizes": [1, -2], "huge": 9223372036854775807}})";

template <typename Error>
auto throws_cause(const char* cause) {
  return testing::ThrowsMessage<Error>(testing::StrEq(cause));
}

TEST(JsonField, refuses_a_stored_file_with_a_format_error) {
  const nlohmann::json document = parse_json_object(kFieldDocument);
  const JsonField a = JsonField(document)["a"];
  const auto out_of_range = throws_cause<FormatError>("a size or count is out of range");
  EXPECT_THAT([&] { return a["sizes"].counts(); }, out_of_range);
  EXPECT_THAT([&] { return a["huge"].count(); }, out_of_range);
  EXPECT_EQ(a["huge"].count(INT64_MAX), INT64_MAX);
  EXPECT_THAT([&] { return a["name"].text(); },
              throws_cause<FormatError>(R"("name" is missing or of the wrong type)"));
  EXPECT_THAT([&] { return a["sizes"].list_of(&JsonField::text); },
              throws_cause<FormatError>("a name is not a string"));
}

TEST(JsonField, tells_its_reader_the_place_of_a_wrong_value) {
  const nlohmann::json document = parse_python_json(kFieldDocument);
  const auto throw_error = [](std::string_view source, const std::string& problem) {
    throw std::domain_error(std::string(source) + ": " + problem);
  };
  const JsonField a = JsonField(document, throw_error, "reply")["a"];
  EXPECT_THAT([&] { return a["sizes"].counts(); },
              throws_cause<std::domain_error>("reply: a.sizes[1] must be an unsigned integer"));
  EXPECT_THAT([&] { return a["name"].text(); },
              throws_cause<std::domain_error>("reply: a.name is missing, but must be a string"));
}

}  // namespace
}  // namespace shardsim::io
