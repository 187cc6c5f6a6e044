#include "tools/explain/plain_data.h"

#include <fmt/core.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "shardsim/core/text.h"

namespace shardsim::explain {
namespace {

using io::require_format;
using Kind = Value::Kind;

constexpr const char* kTooDeep = "it is nested more than 16 deep";
constexpr std::size_t kStepsPerByte = 64;
/// Each takes tens of bytes here, and as little as one in the file.
constexpr std::size_t kMostContainers = std::size_t{1} << 23U;

}  // namespace

/// The opcodes with which protocols 2 to 5 write plain data, as Python's pickletools lists them.
class PlainData::Unpickler {
 public:
  Unpickler(PlainData& data, std::string_view bytes) : data_(data), rest_(bytes) {}

  Value load() {
    for (char opcode = take(1)[0]; opcode != '.'; opcode = take(1)[0]) step(opcode);
    require_format(stack_.size() == 1 && marks_.empty(), kDamaged);
    return stack_[0];
  }

 private:
  static constexpr const char* kDamaged = "its pickle is damaged";

  void step(char opcode) {
    require_format(stack_.size() < kMostContainers, "it has too many values");
    switch (opcode) {
      case '\x80':
        take(1);
        return;  // PROTO
      case '\x95':
        take(8);
        return;  // FRAME
      case 'G':
        take(8);
        [[fallthrough]];  // BINFLOAT
      case 'N':
        return stack_.push_back({});
      case '\x88':
        return push(1);
      case '\x89':
        return push(0);
      case 'K':
        return push(number(1));
      case 'M':
        return push(number(2));
      case 'J':
        return push(signed_number(4));
      case '\x8a':
        return push(signed_number(number(1)));  // LONG1
      case '\x8c':
        return push_text(1);
      case 'X':
        return push_text(4);
      case '\x8d':
        return push_text(8);
      case '}':
        return stack_.push_back(data_.add_container(Kind::Dict));
      case ']':
      case ')':
        return make_tuple(0);
      case '\x85':
        return make_tuple(1);
      case '\x86':
        return make_tuple(2);
      case '\x87':
        return make_tuple(3);
      case 't':
        return make_tuple(since_mark());
      case 'a':
        return extend(Kind::List, 1);
      case 'e':
        return extend(Kind::List, since_mark());
      case 's':
        return extend(Kind::Dict, 2);
      case 'u':
        return extend(Kind::Dict, since_mark());
      case '(':
        require_format(marks_.size() < kMostDepth, kTooDeep);
        return marks_.push_back(stack_.size());
      case 'q':
        return remember(number(1));
      case 'r':
        return remember(number(4));
      case '\x94':
        return remember(static_cast<std::int64_t>(memo_.size()));
      case 'h':
        return recall(number(1));
      case 'j':
        return recall(number(4));
      default:
        break;
    }
    // GLOBAL, INST, OBJ, REDUCE, BUILD, the persistent ids, NEWOBJ, the extensions, STACK_GLOBAL.
    if (std::string_view("cioRbPQ\x81\x82\x83\x84\x92\x93").find(opcode) !=
        std::string_view::npos) {
      throw NamesCode("its pickle names a class or a function, which no flight-recorder dump does");
    }
    throw io::FormatError(
        fmt::format("its pickle has the opcode {:#04x}, which no dump has", opcode & 0xFF));
  }

  std::string_view take(std::uint64_t size) {
    require_format(size <= rest_.size(), "it is cut short");
    const std::string_view taken = rest_.substr(0, size);
    rest_.remove_prefix(size);
    return taken;
  }

  /// Little-endian. One of more than 64 bits wraps around.
  std::int64_t number(std::size_t size) {
    const std::string_view bytes = take(size);
    std::uint64_t value = 0;
    for (std::size_t i = size; i > 0; --i) {
      value = value << 8U | static_cast<std::uint8_t>(bytes[i - 1]);
    }
    return static_cast<std::int64_t>(value);
  }

  std::int64_t signed_number(std::size_t size) {
    const std::int64_t value = number(size);
    if (size == 0 || size >= 8) return value;
    const std::int64_t sign = std::int64_t{1} << (8 * size - 1);
    return (value ^ sign) - sign;
  }

  void push(std::int64_t value) { stack_.push_back({Kind::Integer, value}); }
  void push_text(std::size_t size) { stack_.push_back(data_.add_text(take(number(size)))); }

  std::size_t since_mark() {
    require_format(!marks_.empty() && marks_.back() <= stack_.size(), kDamaged);
    const std::size_t count = stack_.size() - marks_.back();
    marks_.pop_back();
    return count;
  }

  void make_tuple(std::size_t count) {
    require_format(count <= stack_.size(), kDamaged);
    const Value tuple = data_.add_container(Kind::List);
    data_.append(tuple, std::span(stack_).last(count));
    stack_.resize(stack_.size() - count);
    stack_.push_back(tuple);
  }

  void extend(Kind kind, std::size_t count) {
    require_format(count < stack_.size() && (kind == Kind::List || count % 2 == 0), kDamaged);
    const Value target = stack_[stack_.size() - count - 1];
    require_format(target.kind == kind, kDamaged);
    data_.append(target, std::span(stack_).last(count));
    stack_.resize(stack_.size() - count);
  }

  // Every writer numbers its memo in order, from 0 or 1.
  void remember(std::size_t index) {
    require_format(!stack_.empty() && index <= memo_.size() + 1, kDamaged);
    if (index >= memo_.size()) memo_.resize(index + 1);
    memo_[index] = stack_.back();
  }

  void recall(std::size_t index) {
    require_format(index < memo_.size(), kDamaged);
    stack_.push_back(memo_[index]);
  }

  PlainData& data_;
  std::string_view rest_;
  std::vector<Value> stack_;
  std::vector<std::size_t> marks_;
  std::vector<Value> memo_;
};

/// nlohmann-json's SAX interface.
class PlainData::JsonReader {
 public:
  explicit JsonReader(PlainData& data) : data_(data) {}

  bool null() { return add({}); }
  bool boolean(bool value) { return add({Kind::Integer, value ? 1 : 0}); }
  bool number_integer(std::int64_t value) { return add({Kind::Integer, value}); }
  bool number_unsigned(std::uint64_t value) {
    return number_integer(static_cast<std::int64_t>(value));
  }
  bool number_float(double /*value*/, const std::string& /*text*/) { return null(); }
  bool binary(const nlohmann::json::binary_t& /*value*/) { return null(); }
  bool string(const std::string& text) {
    return add(data_.add_text(data_.unescaped_.emplace_back(text)));
  }
  bool key(const std::string& text) { return string(text); }
  bool start_object(std::size_t /*size*/) { return open(Kind::Dict); }
  bool start_array(std::size_t /*size*/) { return open(Kind::List); }
  bool end_object() { return end_array(); }
  bool end_array() {
    open_.pop_back();
    return true;
  }
  [[noreturn]] static bool parse_error(std::size_t position, const std::string& /*token*/,
                                       const std::exception& error) {
    throw io::FormatError(fmt::format("its JSON is cut short or damaged at byte {}: {}", position,
                                      excerpt(json_error_cause(error.what()))));
  }

 private:
  bool add(Value value) {
    if (open_.empty()) data_.root_ = value;
    if (!open_.empty()) data_.containers_[open_.back().number].items.push_back(value);
    return true;
  }

  bool open(Kind kind) {
    require_format(open_.size() < kMostDepth, kTooDeep);
    const Value container = data_.add_container(kind);
    add(container);
    open_.push_back(container);
    return true;
  }

  PlainData& data_;
  std::vector<Value> open_;
};

PlainData::PlainData(std::string_view bytes, bool is_pickle)
    : steps_left_(kStepsPerByte * bytes.size()) {
  if (is_pickle) {
    root_ = Unpickler(*this, bytes).load();
  } else {
    JsonReader reader(*this);
    nlohmann::json::sax_parse(bytes, &reader);
  }
}

Value PlainData::add_text(std::string_view text) {
  texts_.push_back(text);
  return {Kind::Text, static_cast<std::int64_t>(texts_.size() - 1)};
}

Value PlainData::add_container(Kind kind) {
  require_format(containers_.size() < kMostContainers, "it has too many values");
  containers_.emplace_back();
  return {kind, static_cast<std::int64_t>(containers_.size() - 1)};
}

void PlainData::append(Value container, std::span<const Value> items) {
  Container& own = containers_[container.number];
  own.items.insert(own.items.end(), items.begin(), items.end());
  for (const Value item : items) {
    if (item.kind != Kind::List && item.kind != Kind::Dict) continue;
    own.depth = std::max(own.depth, containers_[item.number].depth + 1);
  }
  require_format(own.depth <= kMostDepth, kTooDeep);
}

void PlainData::spend(std::size_t steps) {
  require_format(steps <= steps_left_, "it repeats its values far more often than a dump does");
  steps_left_ -= steps;
}

std::span<const Value> PlainData::items(Value container) {
  if (container.kind == Kind::None) return {};
  require_format(container.kind == Kind::List || container.kind == Kind::Dict,
                 "it has a number or text in place of a list");
  const std::vector<Value>& own = containers_[container.number].items;
  spend(own.size() / 2 + 1);
  return own;
}

Value PlainData::at(Value dict, std::string_view key) {
  require_format(dict.kind == Kind::Dict, "it has another value in place of a dict");
  const std::span<const Value> own = items(dict);
  for (std::size_t i = 0; i + 1 < own.size(); i += 2) {
    if (own[i].kind == Kind::Text && texts_[own[i].number] == key) return own[i + 1];
  }
  return {};
}

std::string_view PlainData::text(Value value) {
  if (value.kind == Kind::None) return {};
  require_format(value.kind == Kind::Text, "it has another value in place of text");
  spend(texts_[value.number].size() / 32);
  return texts_[value.number];
}

std::int64_t PlainData::integer(Value value, std::int64_t if_none) {
  if (value.kind == Kind::None) return if_none;
  if (value.kind == Kind::Integer) return value.number;
  const auto number = value.kind == Kind::Text ? parse_id(text(value)) : std::nullopt;
  if (!number) throw io::FormatError("it has another value in place of a number");
  return *number;
}

}  // namespace shardsim::explain
