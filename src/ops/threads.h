#pragma once

#include <c10/util/FunctionRef.h>

#include <cstdint>

namespace farspan {

// Calls body(begin, end) on ATen's threads, for ranges that cover [0, count) and begin at multiples
// of `grain`. Use it in place of at::parallel_for, which is inline, and so has a single thread in
// code that is built without OpenMP, as Farspan is.
void for_each_range(int64_t count, int64_t grain, c10::function_ref<void(int64_t, int64_t)> body);

// The same for `values` values in a format of ops/storage/. The ranges count blocks, not values.
void for_each_block_range(int64_t values, c10::function_ref<void(int64_t, int64_t)> body);

template <typename Body>
void for_each_row(int64_t rows, const Body& body) {
  for_each_range(rows, 16, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) body(row);
  });
}

}  // namespace farspan
