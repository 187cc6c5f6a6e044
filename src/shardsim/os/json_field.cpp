#include "shardsim/os/json_field.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <nlohmann/json.hpp>
#include <optional>

#include "shardsim/core/index.h"
#include "shardsim/core/text.h"
#include "shardsim/os/format_error.h"

namespace shardsim::io {
namespace {

constexpr const char* kCountOutOfRange = "a size or count is out of range";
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

nlohmann::json parse_json_object(std::string_view text) {
  constexpr int kMaxDepth = 16;
  std::int64_t depth = 0;
  bool quoted = false;
  for (std::size_t i = 0; i < text.size(); ++i) {
    if (text[i] == '\\') {
      ++i;
    } else if (text[i] == '"') {
      quoted = !quoted;
    } else if (!quoted && (text[i] == '[' || text[i] == '{')) {
      require_format(++depth <= kMaxDepth, "its JSON is nested too deeply");
    } else if (!quoted && (text[i] == ']' || text[i] == '}')) {
      --depth;
    }
  }
  nlohmann::json json = nlohmann::json::parse(text, nullptr, false);
  require_format(json.is_object(), "its JSON is malformed or cut short");
  return json;
}

nlohmann::json parse_python_json(std::string_view text) {
  auto parsed = nlohmann::json::parse(text, nullptr, /*allow_exceptions=*/false);
  if (!parsed.is_discarded()) return parsed;
  return nlohmann::json::parse(with_non_finite_quoted(text), nullptr, false);
}

bool JsonField::is_given() const { return value_ != nullptr && !value_->is_null(); }

bool JsonField::is_list() const { return is_given() && value_->is_array(); }

JsonField JsonField::operator[](const std::string& key) const {
  if (is_given() && (throw_error_ != nullptr || !key_.empty()))
    require(value_->is_object(), "an object");
  const bool has_key = is_given() && value_->contains(key);
  JsonField member = child(has_key ? &value_->at(key) : nullptr, (path_.empty() ? "" : ".") + key);
  member.key_ = key;
  return member;
}

std::vector<std::pair<std::string, JsonField>> JsonField::members() const {
  require(is_given() && value_->is_object(), "an object");
  std::vector<std::pair<std::string, JsonField>> fields;
  for (auto member = value_->begin(); member != value_->end(); ++member) {
    fields.emplace_back(member.key(), child(&*member, (path_.empty() ? "" : ".") + member.key()));
  }
  return fields;
}

std::vector<JsonField> JsonField::items() const {
  require(is_list(), "a list");
  std::vector<JsonField> fields;
  fields.reserve(value_->size());
  for (const nlohmann::json& item : *value_) {
    fields.push_back(child(&item, fmt::format("[{}]", fields.size())));
  }
  return fields;
}

std::vector<JsonField> JsonField::items(std::int64_t count, std::string_view each) const {
  std::vector<JsonField> fields = items();
  if (count_of(fields) == count) return fields;
  refuse(fmt::format("has {} for {}", counted(count_of(fields), "item"), counted(count, each)));
}

std::vector<JsonField> JsonField::items_if_given() const {
  return is_given() ? items() : std::vector<JsonField>();
}

std::string JsonField::text() const {
  require(is_given() && value_->is_string(), "a string", "a name is not a string");
  return value_->get<std::string>();
}

std::size_t JsonField::choice(std::span<const std::string_view> names) const {
  const std::string name = text();
  const auto found = std::ranges::find(names, name);
  if (found != names.end()) return found - names.begin();
  refuse(fmt::format("is {}, which is none of {}", excerpt(name),
                     joined(std::vector<std::string>(names.begin(), names.end()), ", ")));
}

bool JsonField::is_true() const {
  if (is_given()) require(value_->is_boolean(), "true or false");
  return is_given() && value_->get<bool>();
}

std::int64_t JsonField::integer(std::int64_t least, std::int64_t most) const {
  require(is_given() && is_int64(*value_), "a signed integer of 64 bits");
  const auto number = value_->get<std::int64_t>();
  if (number < least || number > most) {
    refuse(fmt::format("is {}, but must be from {} to {}", number, least, most));
  }
  return number;
}

std::vector<std::int64_t> JsonField::integers() const {
  require(is_list(), "a list");
  std::vector<std::int64_t> numbers;
  numbers.reserve(value_->size());
  for (const nlohmann::json& item : *value_) {
    numbers.push_back(is_int64(item) ? item.get<std::int64_t>()
                                     : items()[numbers.size()].integer());
  }
  return numbers;
}

std::uint64_t JsonField::unsigned_integer() const {
  require(is_given() && value_->is_number_unsigned(), "an unsigned integer", kCountOutOfRange);
  return value_->get<std::uint64_t>();
}

std::int64_t JsonField::count(std::int64_t most) const {
  const bool fits = std::cmp_less_equal(unsigned_integer(), most);
  if (throw_error_ == nullptr) require_format(fits, kCountOutOfRange);
  return integer(0, most);
}

std::vector<std::int64_t> JsonField::counts() const {
  return list_of([](const JsonField& item) { return item.count(INT64_MAX); });
}

std::int64_t JsonField::append_floats(std::vector<float>& values) const {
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

void JsonField::refuse(const std::string& problem) const {
  if (throw_error_ != nullptr) throw_error_(source_, path_ + " " + problem);
  throw FormatError(path_ + " " + problem);
}

JsonField JsonField::child(const nlohmann::json* value, const std::string& step) const {
  JsonField field = *this;
  field.value_ = value;
  field.path_ += step;
  field.key_.clear();
  return field;
}

void JsonField::require(bool holds, std::string_view kind, const char* if_keyless) const {
  if (holds) return;
  if (throw_error_ == nullptr) {
    if (!key_.empty()) throw FormatError('"' + key_ + "\" is missing or of the wrong type");
    if (if_keyless != nullptr) throw FormatError(if_keyless);
  }
  refuse(fmt::format("{}must be {}", is_given() ? "" : "is missing, but ", kind));
}

}  // namespace shardsim::io
