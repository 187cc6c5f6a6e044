#include "shardsim/comm/reduction.h"

#include <cstdint>
#include <cstring>
#include <functional>

#include "shardsim/core/half.h"

namespace shardsim {
namespace {

// A region may start at any byte, so elements are copied in and out.
template <typename T, typename Add = std::plus<T>>
void add_as(std::byte* sums, const std::byte* terms, std::size_t size_bytes, Add add = {}) {
  for (std::size_t at = 0; at < size_bytes; at += sizeof(T)) {
    T sum;
    T term;
    std::memcpy(&sum, sums + at, sizeof(T));
    std::memcpy(&term, terms + at, sizeof(T));
    sum = add(sum, term);
    std::memcpy(sums + at, &sum, sizeof(T));
  }
}

}  // namespace

void add_elements(ElementType type, std::byte* sums, const std::byte* terms,
                  std::size_t size_bytes) {
  switch (type) {
    case ElementType::Byte:
      return add_as<std::uint8_t>(sums, terms, size_bytes);
    case ElementType::Int32:
      return add_as<std::uint32_t>(sums, terms, size_bytes);
    case ElementType::Int64:
      return add_as<std::uint64_t>(sums, terms, size_bytes);
    case ElementType::Fp16:
      return add_as<std::uint16_t>(sums, terms, size_bytes, [](std::uint16_t a, std::uint16_t b) {
        return to_fp16(from_fp16(a) + from_fp16(b));
      });
    case ElementType::Bf16:
      return add_as<std::uint16_t>(sums, terms, size_bytes, [](std::uint16_t a, std::uint16_t b) {
        return to_bf16(from_bf16(a) + from_bf16(b));
      });
    case ElementType::Fp32:
      return add_as<float>(sums, terms, size_bytes);
    case ElementType::Fp64:
      return add_as<double>(sums, terms, size_bytes);
  }
}

}  // namespace shardsim
