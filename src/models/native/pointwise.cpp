#include "models/native/pointwise.h"

#include <ATen/ops/rms_norm.h>

#include "ops/autograd.h"
#include "ops/cpu/rows.h"
#include "ops/kernels.h"
#include "ops/threads.h"
#include "ops/views.h"

namespace farspan {
namespace {

template <typename Value>
Tensors rms_norm_backward(const Tensors& saved, const Tensors& gradients) {
  // The weight's gradient is summed in fixed chunks, so it does not depend on the thread count.
  constexpr int64_t kChunkTokens = 32;
  const at::Tensor& hidden = saved[0];
  const at::Tensor gradient = gradients[0].contiguous();
  const at::Tensor grad_input = gradient.new_empty(gradient.sizes());
  const int64_t tokens = hidden.size(0);
  const at::Tensor sums =
      hidden.new_zeros({(tokens + kChunkTokens - 1) / kChunkTokens, hidden.size(1)}, at::kFloat);
  const auto backward = kernel::row_kernels<Value>().rms_norm_backward;
  for_each_range(sums.size(0), 1, [&](int64_t begin, int64_t end) {
    for (int64_t token = begin * kChunkTokens; token < std::min(tokens, end * kChunkTokens);
         ++token) {
      backward(matrix_of<Value>(hidden)[token], matrix_of<Value>(saved[1]).first,
               floats_of(saved[2])[token], matrix_of<Value>(gradient)[token], hidden.size(1),
               matrix_of<Value>(grad_input)[token], matrix_of<float>(sums)[token / kChunkTokens]);
    }
  });
  return {grad_input, sums.sum(0)};
}

template <typename Value>
ForwardResult rms_norm_forward(const at::Tensor& hidden, const at::Tensor& weight, float epsilon) {
  const at::Tensor out = hidden.new_empty(hidden.sizes());
  const at::Tensor rstd = hidden.new_empty({hidden.size(0)}, at::kFloat);
  const auto forward = kernel::row_kernels<Value>().rms_norm;
  for_each_row(hidden.size(0), [&](int64_t token) {
    floats_of(rstd)[token] =
        forward(matrix_of<Value>(hidden)[token], matrix_of<Value>(weight).first, epsilon,
                hidden.size(1), matrix_of<Value>(out)[token]);
  });
  return {{out}, {hidden, weight, rstd}, rms_norm_backward<Value>};
}

}  // namespace

at::Tensor rms_norm(const at::Tensor& hidden, const at::Tensor& weight, double epsilon) {
  // On a GPU, ATen's is fused too.
  if (!hidden.is_cpu() || !suits_kernels(hidden))
    return at::rms_norm(hidden, weight.sizes(), weight, epsilon);
  return differentiable({hidden, weight}, [&] {
    return with_value_type(hidden, [&]<typename Value>(Value) {
      return rms_norm_forward<Value>(hidden, weight, static_cast<float>(epsilon));
    });
  })[0];
}

at::Tensor swiglu(const at::Tensor& gate_up) {
  const Kernels& kernels = Kernels::on(gate_up.device());
  const auto backward = [&kernels](const Tensors& saved, const Tensors& gradients) {
    const at::Tensor result = saved[0].new_empty(saved[0].sizes());
    kernels.swiglu_backward(saved[0], gradients[0], result);
    return Tensors{result};
  };
  return differentiable({gate_up}, [&] {
    const at::Tensor out = gate_up.new_empty({gate_up.size(0), gate_up.size(1) / 2});
    kernels.swiglu(gate_up, out);
    return ForwardResult{{out}, {gate_up}, backward};
  })[0];
}

}  // namespace farspan
