#pragma once

#include <ATen/core/Tensor.h>

namespace farspan {

// out = left @ right, or += with `add`. `out` must be contiguous. With `add` it must be fp32, and a
// product of 16-bit operands is not rounded before it is added.
void matmul_into(const at::Tensor& out, const at::Tensor& left, const at::Tensor& right,
                 bool add = false);
at::Tensor matmul_new(const at::Tensor& left, const at::Tensor& right);

// Without bf16 instructions, converting the operands costs less than what ATen does with them.
bool is_faster_in_fp32(const at::Tensor& left);

}  // namespace farspan
