#pragma once

// Comes before Highway in every file that is built for each SIMD target. Sums are arrays of
// vectors, which targets with run-time vector sizes do not allow.
#ifndef HWY_DISABLED_TARGETS
#define HWY_DISABLED_TARGETS (HWY_SVE | HWY_SVE2 | HWY_SVE_256 | HWY_SVE2_128 | HWY_RVV)
#endif
