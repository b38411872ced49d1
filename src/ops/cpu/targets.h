#pragma once

// The Highway targets that the kernels leave out: those that ops/codec/simd.cpp does, and those
// whose vectors have no operators and cannot be kept in arrays. Include it before Highway.
#define HWY_DISABLED_TARGETS \
  ((HWY_AVX3 - 1) | HWY_SSSE3 | HWY_SVE | HWY_SVE2 | HWY_SVE_256 | HWY_SVE2_128 | HWY_RVV)
