#include "shardsim/device/tensor.h"

#include <fmt/core.h>

namespace shardsim {

void require_within(const char* what, Range range, std::int64_t size) {
  if (0 <= range.begin && range.begin <= range.end && range.end <= size) return;
  throw ShapeError(fmt::format("{}: elements {} to {} are needed, but there are {}", what,
                               range.begin, range.end, size));
}

}  // namespace shardsim
