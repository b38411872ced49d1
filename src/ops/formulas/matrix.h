#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define FARSPAN_HOST_DEVICE __host__ __device__
#else
#define FARSPAN_HOST_DEVICE
#endif

// How kernels see a tensor. They load its values as fp32, and compute in that.
namespace farspan::kernel {

// The upper half of an fp32.
struct Bf16 {
  uint16_t bits;
};

// Rows of adjacent values, which are `stride` values apart. `Value` is float or Bf16.
template <typename Value>
struct Matrix {
  Value* first;
  int64_t stride;

  FARSPAN_HOST_DEVICE Value* operator[](int64_t row) const { return first + row * stride; }
  Matrix from(int64_t row, int64_t column = 0) const { return {(*this)[row] + column, stride}; }
};

}  // namespace farspan::kernel
