#pragma once

#include <cstdlib>

namespace farspan {

// libFuzzer saves the input of a process that aborts.
inline void require(bool holds) {
  if (!holds) std::abort();
}

}  // namespace farspan
