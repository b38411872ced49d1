#pragma once

#include <ATen/core/Tensor.h>

#include <span>

#include "ops/formulas/matrix.h"

// Gives tensors to the kernels that know nothing of ATen.
namespace farspan {

// Whether the tensor is in fp32 or bf16, and has rows whose values are adjacent.
inline bool suits_kernels(const at::Tensor& values) {
  if (values.scalar_type() != at::kFloat && values.scalar_type() != at::kBFloat16) return false;
  for (int64_t dim = values.dim() - 1, stride = 1; dim > 0; stride *= values.size(dim--)) {
    if (values.size(dim) > 1 && values.stride(dim) != stride) return false;
  }
  return values.numel() > 0;
}

// Calls body(Value()) with the kernels' type for a tensor that suits them.
template <typename Body>
auto with_value_type(const at::Tensor& values, const Body& body) {
  return values.scalar_type() == at::kFloat ? body(float{}) : body(kernel::Bf16{});
}

// A row for each index of the first dimension.
template <typename Value>
kernel::Matrix<Value> matrix_of(const at::Tensor& values) {
  return {static_cast<Value*>(values.data_ptr()), values.stride(0)};
}

inline std::span<float> floats_of(const at::Tensor& values) {
  return {values.data_ptr<float>(), static_cast<size_t>(values.numel())};
}

inline std::byte* start_of(const at::Tensor& bytes) {
  return static_cast<std::byte*>(bytes.data_ptr());
}

}  // namespace farspan
