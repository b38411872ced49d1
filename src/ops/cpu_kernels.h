#pragma once

#include <ATen/Parallel.h>

#include "ops/kernels.h"
#include "ops/views.h"

namespace farspan {

// Those of ops/cpu/ and ops/codec/.
const Kernels& cpu_kernels();

template <typename Body>
void for_each_row(int64_t rows, const Body& body) {
  at::parallel_for(0, rows, 16, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) body(row);
  });
}

}  // namespace farspan
