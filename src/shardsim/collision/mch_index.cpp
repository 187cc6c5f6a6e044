#include "shardsim/collision/mch_index.h"

#include <sys/mman.h>

#include <memory>

namespace shardsim::collision {

void advise_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] std::size_t size_bytes) {
#ifdef MADV_HUGEPAGE
  constexpr std::size_t kPageBytes = std::size_t{2} << 20U;
  if (std::align(kPageBytes, kPageBytes, data, size_bytes) == nullptr) return;
  // A refusal changes nothing but speed.
  ::madvise(data, size_bytes - size_bytes % kPageBytes, MADV_HUGEPAGE);
#endif
}

}  // namespace shardsim::collision
