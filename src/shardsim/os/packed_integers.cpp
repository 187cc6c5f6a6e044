#include "shardsim/os/packed_integers.h"

#include <cstring>

namespace shardsim {
namespace {

/// Calls `action` with a zero of the C++ type.
template <typename Action>
void with_integer_type(IntegerType type, Action action) {
  switch (type) {
    case IntegerType::U8:
      return action(std::uint8_t{});
    case IntegerType::I8:
      return action(std::int8_t{});
    case IntegerType::U16:
      return action(std::uint16_t{});
    case IntegerType::I16:
      return action(std::int16_t{});
    case IntegerType::U32:
      return action(std::uint32_t{});
    case IntegerType::I32:
      return action(std::int32_t{});
    case IntegerType::U64:
    case IntegerType::I64:
      return action(std::int64_t{});
  }
}

}  // namespace

void append_packed(IntegerType type, std::span<const std::int64_t> values, std::string& bytes) {
  const std::size_t start = bytes.size();
  bytes.resize(start + values.size() * bytes_of(type));
  with_integer_type(type, [&](auto zero) {
    char* next = bytes.data() + start;
    for (const std::int64_t value : values) {
      std::memcpy(next, &value, sizeof zero);
      next += sizeof zero;
    }
  });
}

void unpack(IntegerType type, std::string_view bytes, std::vector<std::int64_t>& values) {
  values.resize(bytes.size() / bytes_of(type));
  with_integer_type(type, [&](auto stored) {
    const char* next = bytes.data();
    for (std::int64_t& value : values) {
      std::memcpy(&stored, next, sizeof stored);
      value = +stored;
      next += sizeof stored;
    }
  });
}

}  // namespace shardsim
