#include "shardsim/data/sample_time.h"

#include <chrono>
#include <cmath>

#include "shardsim/data/cells.h"

namespace shardsim {
namespace {

constexpr std::int64_t kBillion = 1'000'000'000;

/// Takes the pieces of a date from the front of a text. Once one is missing, it is spoilt.
class DateText {
 public:
  explicit DateText(std::string_view text) : rest_(text) {}

  bool skip_one_of(std::string_view marks) {
    if (rest_.empty() || marks.find(rest_.front()) == std::string_view::npos) return false;
    rest_.remove_prefix(1);
    return true;
  }

  bool skip(std::string_view word) {
    if (!rest_.starts_with(word)) return false;
    rest_.remove_prefix(word.size());
    return true;
  }

  [[nodiscard]] bool at_digit() const {
    return !rest_.empty() && rest_[0] >= '0' && rest_[0] <= '9';
  }

  int number(int least_digits, int most_digits, int largest) {
    int value = 0;
    int digits = 0;
    for (; digits < most_digits && at_digit(); ++digits) value = 10 * value + take_digit();
    require(digits >= least_digits && value <= largest);
    return value;
  }

  std::int64_t billionths() {
    std::int64_t value = 0;
    for (std::int64_t unit = kBillion / 10; at_digit(); unit /= 10) value += unit * take_digit();
    return value;
  }

  void require(bool holds) { is_spoilt_ = is_spoilt_ || !holds; }
  [[nodiscard]] bool was_all_read() const { return rest_.empty() && !is_spoilt_; }

 private:
  int take_digit() {
    const int digit = rest_.front() - '0';
    rest_.remove_prefix(1);
    return digit;
  }

  std::string_view rest_;
  bool is_spoilt_ = false;
};

/// Minutes ahead of UTC.
int take_zone(DateText& text) {
  text.skip(" ");
  if (text.skip("Z") || text.skip("UTC")) return 0;
  const bool ahead = text.skip("+");
  if (!ahead && !text.skip("-")) return 0;
  int minutes = 60 * text.number(2, 2, 23);
  if (text.skip(":") || text.at_digit()) minutes += text.number(2, 2, 59);
  return ahead ? minutes : -minutes;
}

std::optional<SampleTime> parse_iso_date(std::string_view cell) {
  DateText text(cell);
  const std::chrono::year year(text.number(4, 4, 9999));
  text.require(text.skip_one_of("-/"));
  const std::chrono::month month(text.number(1, 2, 12));
  text.require(text.skip_one_of("-/"));
  const std::chrono::year_month_day date(year, month, std::chrono::day(text.number(1, 2, 31)));
  std::chrono::seconds time = std::chrono::sys_days(date).time_since_epoch();
  std::int64_t billionths = 0;
  if (text.skip_one_of("T ")) {
    time += std::chrono::hours(text.number(1, 2, 24));
    text.require(text.skip(":"));
    time += std::chrono::minutes(text.number(2, 2, 59));
    if (text.skip(":")) time += std::chrono::seconds(text.number(2, 2, 60));
    if (text.skip_one_of(".,")) billionths = text.billionths();
    time -= std::chrono::minutes(take_zone(text));
  }
  if (!date.ok() || !text.was_all_read()) return std::nullopt;
  return SampleTime(time.count(), billionths);
}

}  // namespace

std::optional<SampleTime> parse_time_cell(std::string_view cell) {
  if (has_lost_digits(cell)) return std::nullopt;
  if (const auto whole = parse_integer_cell(cell)) {
    // A pattern from 2^63 up would sort before all others.
    if (*whole < 0 && !cell.starts_with('-')) return std::nullopt;
    return SampleTime(*whole, 0);
  }
  if (const auto number = parse_number_cell(cell); number && std::abs(*number) < 0x1p62) {
    const double whole = std::floor(*number);
    return SampleTime(std::llround(whole), std::llround((*number - whole) * kBillion));
  }
  return parse_iso_date(cell);
}

}  // namespace shardsim
