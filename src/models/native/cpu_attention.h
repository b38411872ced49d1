#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

namespace farspan {

// Attention by the kernels of ops/cpu/attention.h, on packed samples of the given `lengths`. The
// inputs must satisfy suits_kernels(). They and the result are [token, head, head_dim].
at::Tensor attend_on_cpu(const at::Tensor& queries, const at::Tensor& keys,
                         const at::Tensor& values, const std::vector<int64_t>& lengths,
                         int64_t window);

}  // namespace farspan
