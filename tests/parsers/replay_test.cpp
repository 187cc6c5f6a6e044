#include <gmock/gmock.h>

#include <filesystem>
#include <stdexcept>

#include "tests/parsers/target.h"
#include "tests/support/scratch_folder.h"

namespace shardsim::test::parsers {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

class KeptInputs : public testing::TestWithParam<std::size_t> {};

// A name starts with what must become of the input.
TEST_P(KeptInputs, are_accepted_or_refused_as_their_names_say) {
  const Target& target = all_targets()[GetParam()];
  std::set<bool> outcomes;
  for (const auto& entry :
       std::filesystem::directory_iterator("fixtures/parsers/" + std::string(target.name))) {
    const std::string name = entry.path().filename();
    SCOPED_TRACE(name);
    ASSERT_TRUE(name.starts_with("accepted-") || name.starts_with("refused-"));
    const bool is_good = name.starts_with("accepted-");
    EXPECT_NO_THROW(EXPECT_EQ(target.run(contents_of(entry.path())), is_good));
    outcomes.insert(is_good);
  }
  EXPECT_EQ(outcomes.size(), 2U);
}

INSTANTIATE_TEST_SUITE_P(, KeptInputs, testing::Range<std::size_t>(0, all_targets().size()),
                         [](const auto& test) {
                           return std::string(all_targets()[test.param].name);
                         });

TEST(ParserTargets, take_only_a_whole_error_as_a_refusal) {
  const auto throwing = [](const auto& error) {
    return [thrown = std::make_exception_ptr(error)] {
      return accepts({"a.csv"}, [&] { std::rethrow_exception(thrown); });
    };
  };
  EXPECT_FALSE(throwing(InputError("cause", "remedy", {"a.csv"}))());
  EXPECT_THAT(throwing(InputError("cause", "remedy", {"b.csv"})),
              ThrowsMessage<std::logic_error>(HasSubstr("names its source")));
  EXPECT_THAT(throwing(InputError("cause", "", {"a.csv"})),
              ThrowsMessage<std::logic_error>(HasSubstr("a remedy")));
  EXPECT_THROW(throwing(std::out_of_range("at"))(), std::out_of_range);
}

}  // namespace
}  // namespace shardsim::test::parsers
