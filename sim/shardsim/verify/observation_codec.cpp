#include "shardsim/verify/observation_codec.h"

#include <tuple>
#include <type_traits>

#include "shardsim/device/tensor.h"

// Observations are aggregates, so their fields are found by counting and need no list here that
// could fall behind.
namespace shardsim::sim {
namespace {

struct AnyField {
  template <typename T>
  operator T() const;
};

template <typename T, typename... Fields>
constexpr std::size_t field_count() {
  if constexpr (requires { T{Fields{}..., AnyField{}}; }) {
    return field_count<T, Fields..., AnyField>();
  } else {
    return sizeof...(Fields);
  }
}

template <typename T>
auto tie_fields(T& value) {
  constexpr std::size_t kCount = field_count<std::remove_const_t<T>>();
  if constexpr (kCount == 2) {
    auto& [a, b] = value;
    return std::tie(a, b);
  } else if constexpr (kCount == 3) {
    auto& [a, b, c] = value;
    return std::tie(a, b, c);
  } else if constexpr (kCount == 4) {
    auto& [a, b, c, d] = value;
    return std::tie(a, b, c, d);
  } else if constexpr (kCount == 5) {
    auto& [a, b, c, d, e] = value;
    return std::tie(a, b, c, d, e);
  } else if constexpr (kCount == 6) {
    auto& [a, b, c, d, e, f] = value;
    return std::tie(a, b, c, d, e, f);
  } else {
    auto& [a, b, c, d, e, f, g] = value;
    return std::tie(a, b, c, d, e, f, g);
  }
}

template <typename T>
concept Resizable = requires(T list) {
  list.resize(0);
};

template <typename T>
void encode_value(const T& value, std::vector<std::byte>& bytes) {
  if constexpr (std::is_trivially_copyable_v<T>) {
    const auto own = std::as_bytes(std::span(&value, 1));
    bytes.insert(bytes.end(), own.begin(), own.end());
  } else if constexpr (!Resizable<T>) {
    std::apply([&](const auto&... field) { (encode_value(field, bytes), ...); }, tie_fields(value));
  } else if constexpr (std::is_trivially_copyable_v<typename T::value_type>) {
    encode_value(count_of(value), bytes);
    const auto own = std::as_bytes(std::span(value));
    bytes.insert(bytes.end(), own.begin(), own.end());
  } else {
    encode_value(count_of(value), bytes);
    for (const auto& element : value) encode_value(element, bytes);
  }
}

void take_bytes(std::span<const std::byte>& bytes, std::span<std::byte> target) {
  std::ranges::copy(part_of(bytes, {0, count_of(target)}), target.begin());
  bytes = bytes.subspan(target.size());
}

template <typename T>
void decode_value(std::span<const std::byte>& bytes, T& value) {
  if constexpr (std::is_trivially_copyable_v<T>) {
    take_bytes(bytes, std::as_writable_bytes(std::span(&value, 1)));
  } else if constexpr (!Resizable<T>) {
    std::apply([&](auto&... field) { (decode_value(bytes, field), ...); }, tie_fields(value));
  } else {
    std::int64_t size = 0;
    decode_value(bytes, size);
    require_within("encoded list", {0, size}, count_of(bytes));
    value.resize(size);
    if constexpr (std::is_trivially_copyable_v<typename T::value_type>) {
      take_bytes(bytes, std::as_writable_bytes(std::span(value)));
    } else {
      for (auto& element : value) decode_value(bytes, element);
    }
  }
}

template <std::size_t kIndex = 0>
Observation decode_alternative(std::size_t index, std::span<const std::byte>& bytes) {
  if constexpr (kIndex == std::variant_size_v<Observation>) {
    throw ShapeError("the bytes are no kind of observation");
  } else {
    if (index != kIndex) return decode_alternative<kIndex + 1>(index, bytes);
    std::variant_alternative_t<kIndex, Observation> report;
    decode_value(bytes, report);
    return report;
  }
}

}  // namespace

void append_encoded(const Observation& observation, std::vector<std::byte>& bytes) {
  encode_value(observation.index(), bytes);
  std::visit([&](const auto& report) { encode_value(report, bytes); }, observation);
}

Observation take_decoded(std::span<const std::byte>& bytes) {
  std::size_t index = 0;
  decode_value(bytes, index);
  return decode_alternative(index, bytes);
}

}  // namespace shardsim::sim
