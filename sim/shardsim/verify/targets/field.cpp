#include "shardsim/verify/targets/field.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "shardsim/core/text.h"
#include "shardsim/verify/targets/declaration.h"

namespace shardsim::sim::targets {
namespace {

constexpr std::array<std::pair<std::string_view, float>, 3> kNonFinite = {
    {{"NaN", NAN}, {"Infinity", INFINITY}, {"-Infinity", -INFINITY}}};

/// JSON has no such numbers, but Python writes them.
std::string with_non_finite_quoted(std::string_view line) {
  std::string quoted;
  quoted.reserve(line.size());
  bool in_text = false;
  for (std::size_t size = 1; !line.empty(); line.remove_prefix(size)) {
    const auto* word = std::ranges::find_if(
        kNonFinite, [&](const auto& entry) { return !in_text && line.starts_with(entry.first); });
    if (word != kNonFinite.end()) {
      size = word->first.size();
      quoted.append("\"").append(word->first).append("\"");
      continue;
    }
    size = in_text && line.front() == '\\' && line.size() > 1 ? 2 : 1;
    if (line.front() == '"') in_text = !in_text;
    quoted.append(line.substr(0, size));
  }
  return quoted;
}

std::optional<float> float_in(const nlohmann::json& value) {
  if (value.is_number()) {
    const auto wide = value.get<double>();
    // From here on the nearest float is infinite, and the cast is undefined.
    if (std::abs(wide) < 0x1.FFFFFFp127) return static_cast<float>(wide);
    return wide < 0 ? -INFINITY : INFINITY;
  }
  for (const auto& [word, number] : kNonFinite) {
    if (value.is_string() && value.get_ref<const std::string&>() == word) return number;
  }
  return std::nullopt;
}

bool is_int64(const nlohmann::json& value) {
  return value.is_number_integer() &&
         (!value.is_number_unsigned() || value.get<std::uint64_t>() <= INT64_MAX);
}

}  // namespace

Field::Field(std::string_view line, std::string_view request) : request_(request) {
  auto parsed = nlohmann::json::parse(line, nullptr, /*allow_exceptions=*/false);
  if (parsed.is_discarded()) {
    parsed = nlohmann::json::parse(with_non_finite_quoted(line), nullptr, false);
  }
  if (!parsed.is_object()) {
    throw ProtocolError(fmt::format("the target's answer to \"{}\" is no JSON object: {}", request,
                                    excerpt(line.substr(0, line.find_last_not_of("\r\n") + 1))));
  }
  document_ = std::make_shared<const nlohmann::json>(std::move(parsed));
  value_ = document_.get();
}

bool Field::is_given() const { return value_ != nullptr && !value_->is_null(); }

bool Field::is_list() const { return is_given() && value_->is_array(); }

Field Field::operator[](const std::string& key) const {
  if (is_given()) require(value_->is_object(), "an object");
  const bool has_key = is_given() && value_->contains(key);
  return child(has_key ? &value_->at(key) : nullptr, (path_.empty() ? "" : ".") + key);
}

std::vector<std::string> Field::keys() const {
  if (!is_given()) return {};
  require(value_->is_object(), "an object");
  std::vector<std::string> keys;
  for (auto member = value_->begin(); member != value_->end(); ++member) {
    keys.push_back(member.key());
  }
  return keys;
}

std::vector<Field> Field::items() const {
  require(is_list(), "a list");
  std::vector<Field> fields;
  fields.reserve(value_->size());
  for (const nlohmann::json& item : *value_) {
    fields.push_back(child(&item, fmt::format("[{}]", fields.size())));
  }
  return fields;
}

std::vector<Field> Field::items(std::int64_t count, std::string_view each) const {
  std::vector<Field> fields = items();
  if (count_of(fields) == count) return fields;
  refuse(fmt::format("has {} for {}", counted(count_of(fields), "item"), counted(count, each)));
}

std::vector<Field> Field::items_if_given() const {
  return is_given() ? items() : std::vector<Field>();
}

std::string Field::text() const {
  require(is_given() && value_->is_string(), "a string");
  return value_->get<std::string>();
}

std::size_t Field::choice(std::span<const std::string_view> names) const {
  const std::string name = text();
  const auto found = std::ranges::find(names, name);
  if (found != names.end()) return found - names.begin();
  refuse(fmt::format("is {}, which is none of {}", excerpt(name),
                     joined(std::vector<std::string>(names.begin(), names.end()), ", ")));
}

bool Field::is_true() const {
  if (is_given()) require(value_->is_boolean(), "true or false");
  return is_given() && value_->get<bool>();
}

std::int64_t Field::integer(std::int64_t least, std::int64_t most) const {
  require(is_given() && is_int64(*value_), "a signed integer of 64 bits");
  const auto number = value_->get<std::int64_t>();
  if (number < least || number > most) {
    refuse(fmt::format("is {}, but must be from {} to {}", number, least, most));
  }
  return number;
}

std::vector<std::int64_t> Field::integers() const {
  require(is_list(), "a list");
  std::vector<std::int64_t> numbers;
  numbers.reserve(value_->size());
  for (const nlohmann::json& item : *value_) {
    numbers.push_back(is_int64(item) ? item.get<std::int64_t>()
                                     : items()[numbers.size()].integer());
  }
  return numbers;
}

std::int64_t Field::append_floats(std::vector<float>& values) const {
  if (!is_list()) {
    const std::optional<float> number = is_given() ? float_in(*value_) : std::nullopt;
    require(number.has_value(), "a list of numbers");
    values.push_back(number.value_or(0));
    return 1;
  }
  for (std::size_t index = 0; index < value_->size(); ++index) {
    const std::optional<float> number = float_in((*value_)[index]);
    if (!number) items()[index].refuse("must be a number");
    values.push_back(*number);
  }
  return count_of(*value_);
}

void Field::refuse(const std::string& problem) const {
  throw ProtocolError(
      fmt::format("in the target's answer to \"{}\", {} {}", request_, path_, problem));
}

Field Field::child(const nlohmann::json* value, const std::string& step) const {
  Field field = *this;
  field.value_ = value;
  field.path_ += step;
  return field;
}

void Field::require(bool holds, std::string_view kind) const {
  if (!holds) refuse(fmt::format("{}must be {}", is_given() ? "" : "is missing, but ", kind));
}

}  // namespace shardsim::sim::targets
