#pragma once

#include <algorithm>
#include <cstdint>
#include <string>

#include "base/error.h"

namespace farspan {

// Whether a run should end, after `count` steps in a row whose gradient was not finite. At the last
// step, one bad batch is bad luck, but two mean that the model itself is broken.
inline bool has_diverged(int64_t count, int64_t step, bool is_last) {
  constexpr int64_t kMostNonFiniteSteps = 10;
  return count >= (is_last ? std::min<int64_t>(2, step) : kMostNonFiniteSteps);
}

[[noreturn]] inline void throw_diverged(int64_t count, int64_t step, const std::string& where) {
  throw Error(
      "the gradient was not finite in the last {} steps, up to step {} ({}); the run has diverged, "
      "so try a lower --lr",
      count, step, where);
}

}  // namespace farspan
