#include "tools/launch/world_parity.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <iomanip>
#include <map>
#include <regex>
#include <sstream>

#include "shardsim/checks/runtime_checks.h"
#include "shardsim/core/text.h"
#include "shardsim/runtime/process/call.h"

namespace shardsim::cli {
namespace {

using sim::runtime::RecordedValue;

constexpr const char* kPrinted = "the numbers that rank 0 prints";
// As for a recorded value: 256 roundings of fp32.
constexpr double kPrintedShare = 0x1p-16;
constexpr std::size_t kDigitsOfAFloat = 7;
constexpr std::size_t kLongestMatchedWord = 400;

/// A unit of its last digit; or rounding, if it has more digits than fp32 holds. An integer is
/// exact.
double tolerance_of_printed(const std::string& text) {
  const std::size_t point = text.find('.');
  const std::size_t end = std::min(text.find_first_of("eE"), text.size());
  if (point == std::string::npos && end == text.size()) return 0;
  const double decimals = point == std::string::npos ? 0 : static_cast<double>(end - point - 1);
  const double exponent = end == text.size() ? 0 : std::strtod(&text[end + 1], nullptr);
  const double unit = std::pow(10.0, exponent - decimals);
  const std::size_t first = std::min(text.find_first_of("123456789"), end);
  const bool is_long = end - first - (first < point && point < end ? 1 : 0) > kDigitsOfAFloat;
  return std::max(unit, is_long ? std::abs(std::strtod(text.c_str(), nullptr)) * kPrintedShare : 0);
}

Records printed_numbers(const std::string& output) {
  static const std::regex kNumber(R"([-+]?(\d+\.?\d*([eE][-+]?\d+)?|\bnan\b|\binf\b))");
  Records records;
  std::istringstream lines(output);
  for (std::string line; std::getline(lines, line);) {
    std::istringstream words(line);
    for (std::string word; words >> std::setw(kLongestMatchedWord) >> word;) {
      for (std::sregex_iterator match(word.begin(), word.end(), kNumber), end; match != end;
           ++match) {
        records.push_back({.name = kPrinted,
                           .numbers = {match->str()},
                           .tolerance = tolerance_of_printed(match->str()),
                           .place = {.rank = 0, .text = excerpt(line)}});
      }
    }
  }
  return records;
}

bool are_close(const std::string& a, const std::string& b, double tolerance) {
  constexpr double kSlackForDecimals = 1 + 1e-6;
  return a == b || (tolerance > 0 &&
                    std::abs(std::strtod(a.c_str(), nullptr) - std::strtod(b.c_str(), nullptr)) <=
                        tolerance * kSlackForDecimals);
}

/// Two runs that both end in NaN or overflow have not been shown to agree.
std::int64_t finite_count(const RecordedValue& value) {
  return std::ranges::count_if(value.numbers, [](const std::string& text) {
    return !text.ends_with("nan") && !text.ends_with("inf");
  });
}

bool is_partly_lost(const RecordedValue& value) {
  return finite_count(value) < count_of(value.numbers);
}

bool is_lost(const RecordedValue& value) {
  return is_partly_lost(value) && finite_count(value) == 0;
}

/// By name and rank, in the order in which they were recorded.
using Series = std::map<std::string, std::map<Rank, std::vector<const RecordedValue*>>>;

Series series_of(const Records& records) {
  Series series;
  for (const RecordedValue& value : records) series[value.name][value.place.rank].push_back(&value);
  return series;
}

/// How `own` departs from `first`. Empty if it does not.
std::string departure_of(const RecordedValue& own, const RecordedValue& first,
                         const std::string& there) {
  if (own.numbers.size() != first.numbers.size()) {
    return fmt::format("has {} here, and {} {}", counted(count_of(own.numbers), "number"),
                       first.numbers.size(), there);
  }
  const bool is_printed = own.name == kPrinted;
  // Python drops the zeros that end a rounded number, so the finer unit is the true one.
  const double least = std::min(own.tolerance, first.tolerance);
  const double tolerance =
      is_printed && least > 0 ? least : std::max(own.tolerance, first.tolerance);
  for (std::size_t i = 0; i < own.numbers.size(); ++i) {
    if (are_close(own.numbers[i], first.numbers[i], tolerance)) continue;
    return fmt::format("{} {} here, and {} {}{}",
                       own.numbers.size() > 1 ? fmt::format("has, as element {},", i) : "is",
                       own.numbers[i], first.numbers[i], there,
                       is_printed ? ", in the line " + own.place.text : "");
  }
  return {};
}

std::optional<sim::Finding> first_departure(const Records& records, const Records& first_records,
                                            const std::string& there, std::int64_t& compared) {
  const Series own = series_of(records);
  const Series first = series_of(first_records);
  for (const auto& [name, by_rank] : first) {
    if (!own.contains(name))
      return sim::Finding{.message = fmt::format("{:?} is missing here, but not {}", name, there)};
  }
  for (const auto& [name, by_rank] : own) {
    if (!first.contains(name))
      return sim::Finding{.message = fmt::format("{:?} is here, but missing {}", name, there)};
    const std::vector<const RecordedValue*>& expected = first.at(name).begin()->second;
    for (const auto& [rank, values] : by_rank) {
      for (std::size_t i = 0; i < std::min(values.size(), expected.size()); ++i) {
        compared += finite_count(*values[i]);
        const std::string how = departure_of(*values[i], *expected[i], there);
        if (how.empty()) continue;
        if (name == kPrinted)
          return sim::Finding{.message = "a number that rank 0 prints " + how, .ranks = {0}};
        std::vector<sim::SourcePlace> where = {values[i]->place};
        return sim::Finding{.message = fmt::format("rank {}'s value {} of {:?} {}{}", rank, i + 1,
                                                   name, how, sim::runtime::describe_places(where)),
                            .ranks = {rank},
                            .where = where};
      }
      if (values.size() == expected.size()) continue;
      return sim::Finding{
          .message = fmt::format("rank {} has {} of {:?} here, and {} {}", rank,
                                 counted(count_of(values), "value"), name, expected.size(), there),
          .ranks = {rank}};
    }
  }
  return std::nullopt;
}

}  // namespace

void check_world_parity(std::span<sim::WorldReport> worlds, std::span<const Records> records) {
  const bool has_records = !std::ranges::all_of(records, &Records::empty);
  std::vector<sim::WorldReport*> whole;
  std::vector<Records> values;
  for (std::size_t i = 0; i < worlds.size(); ++i) {
    if (!worlds[i].result.ok) continue;
    whole.push_back(&worlds[i]);
    values.push_back(has_records ? records[i]
                                 : printed_numbers(worlds[i].result.outputs.at(0).out));
  }
  std::vector<std::int32_t> agreeing;
  std::vector<std::optional<sim::Finding>> findings;
  std::vector<std::int64_t> compared(whole.size());
  for (std::size_t i = 0; i < whole.size(); ++i) {
    const std::string there = sim::on_ranks({whole[0]->result.world_size});
    findings.push_back(first_departure(values[i], values[0], there, compared[i]));
    if (!findings.back()) agreeing.push_back(whole[i]->result.world_size);
  }
  for (std::size_t i = 0; i < whole.size(); ++i) {
    sim::RunResult& result = whole[i]->result;
    sim::CheckResult& check = result.verdict.result_of(sim::checks::kWorldParity);
    check.compared = whole.size() > 1 ? compared[i] : 0;
    if (std::optional<sim::Finding>& finding = findings[i]) {
      finding->check = check.name;
      finding->message += fmt::format(
          "\nEither side may be the wrong one.{}",
          agreeing.size() > 1 ? " The values agree " + sim::on_ranks(agreeing) + "." : "");
      if (!has_records) finding->message += " To compare only some, give them to shardsim.record.";
      result.verdict.fail(std::move(*finding));
      result.ok = false;
      // One world alone cannot show it.
      *(std::ranges::find(whole[i]->replay, "--world") + 1) =
          fmt::format("{},{}", whole[0]->result.world_size, result.world_size);
      whole[i]->replay.insert(whole[i]->replay.begin() + 1, "--parity");
    } else if (const auto lost = std::ranges::find_if(values[i], is_lost);
               lost != values[i].end() && whole.size() > 1) {
      check.reason = "a value is NaN or infinite in each world";
      result.verdict.unchecked.push_back(
          {"--parity", fmt::format("{}, which shows no agreement: {}. Keep it finite, or give only "
                                   "the values that matter to shardsim.record.",
                                   check.reason, has_records ? lost->name : lost->place.text)});
    } else if (check.compared > 0) {
      check.status = sim::CheckStatus::Pass;
      if (std::ranges::any_of(values[i], is_partly_lost)) {
        result.verdict.not_covered.push_back(
            {"--parity", "the elements that are NaN or infinite in each world"});
      }
    } else {
      check.reason = whole.size() > 1 ? "the script recorded and printed no number"
                                      : "no other world size ran to its end";
      result.verdict.unchecked.push_back(
          {"--parity",
           "nothing could be compared, as " + check.reason +
               ". Give two or more world sizes, and mark values with shardsim.record."});
    }
  }
}

}  // namespace shardsim::cli
