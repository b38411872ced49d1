#pragma once

#include <ATen/core/Tensor.h>

namespace farspan {

// sum += gradient.T @ input, where `sum` is fp32 and the others are bf16 CPU tensors with a row for
// each token. ATen would round the product to bf16, and then add it in a pass of its own.
// Returns false and does nothing unless the processor has bf16 instructions and the tensors suit
// it.
bool try_add_bf16_gradient(const at::Tensor& sum, const at::Tensor& gradient,
                           const at::Tensor& input);

}  // namespace farspan
