#pragma once

#include <ATen/Parallel.h>
#include <c10/util/FunctionRef.h>

#include "ops/kernels.h"
#include "ops/views.h"

namespace farspan {

// Those of ops/cpu/, ops/codec/ and ops/storage/.
const Kernels& cpu_kernels();

template <typename Body>
void for_each_row(int64_t rows, const Body& body) {
  at::parallel_for(0, rows, 16, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) body(row);
  });
}

// Calls body(first, end) on ATen's threads, for ranges of the blocks that hold `count` values.
void for_each_block_range(int64_t count, c10::function_ref<void(int64_t, int64_t)> body);

}  // namespace farspan
