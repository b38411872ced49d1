#include "model/pointwise.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/mul.h>
#include <ATen/ops/mv.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/silu_backward.h>

#include "shard/differentiable.h"

namespace farspan {
namespace {

Tensors rms_norm_backward(const Tensors& saved, const Tensors& gradients) {
  const at::Tensor& inverse = saved[2];
  const at::Tensor weight = saved[1].to(at::kFloat);
  const at::Tensor gradient = gradients[0].to(at::kFloat);
  const at::Tensor normal = saved[0] * inverse;
  const at::Tensor product = gradient * normal;
  const at::Tensor along = at::mv(product, weight).div_(weight.numel()).unsqueeze(1);
  return {normal.mul_(along.neg_()).addcmul_(gradient, weight).mul_(inverse), product.sum(0)};
}

Tensors swiglu_backward(const Tensors& saved, const Tensors& gradients) {
  const Tensors in = saved[0].chunk(2, 1);
  const at::Tensor result = at::empty(saved[0].sizes(), saved[0].options());
  Tensors out = result.chunk(2, 1);
  at::silu_backward_out(out[0], at::mul_out(out[1], gradients[0], in[1]), in[0]);
  at::silu_out(out[1], in[0]).mul_(gradients[0]);
  return {result};
}

}  // namespace

at::Tensor rms_norm(const at::Tensor& hidden, const at::Tensor& weight, double epsilon) {
  return differentiable({hidden, weight}, [&] {
    const at::Tensor inverse = at::linalg_vector_norm(hidden, 2, {1}, true, at::kFloat)
                                   .square_()
                                   .div_(weight.numel())
                                   .add_(epsilon)
                                   .rsqrt_();
    return Traced{{(hidden * inverse).to(hidden.scalar_type()).mul_(weight)},
                  {hidden, weight, inverse},
                  rms_norm_backward};
  })[0];
}

at::Tensor swiglu(const at::Tensor& gate_up) {
  return differentiable({gate_up}, [&] {
    const Tensors halves = gate_up.chunk(2, 1);
    return Traced{{at::silu(halves[0]).mul_(halves[1])}, {gate_up}, swiglu_backward};
  })[0];
}

}  // namespace farspan
