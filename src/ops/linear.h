#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

namespace farspan {

// PyTorch's linear(), with the matmul of ops/matmul.h in both directions.
at::Tensor native_linear(const at::Tensor& input, const at::Tensor& weight,
                         const std::optional<at::Tensor>& bias);

}  // namespace farspan
