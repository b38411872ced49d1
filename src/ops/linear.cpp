#include "ops/linear.h"

#include "ops/autograd.h"
#include "ops/matmul.h"

namespace farspan {

at::Tensor native_linear(const at::Tensor& input, const at::Tensor& weight,
                         const std::optional<at::Tensor>& bias) {
  const bool for_input = input.requires_grad();
  const bool for_weight = weight.requires_grad();
  const auto backward = [for_input, for_weight](const Tensors& saved, const Tensors& gradients) {
    Tensors result(2);
    if (!gradients[0].defined()) return result;
    const at::Tensor gradient = gradients[0].contiguous();
    if (for_input) result[0] = matmul_new(gradient, saved[0]);
    if (for_weight) result[1] = matmul_new(gradient.t(), saved[1]);
    return result;
  };
  const at::Tensor rows = input.flatten(0, -2).contiguous();
  const at::Tensor output = differentiable({rows, weight}, [&] {
    Tensors saved{weight};
    if (for_weight) saved.push_back(rows);
    return ForwardResult{{matmul_new(rows, weight.t())}, saved, backward};
  })[0];
  std::vector<int64_t> shape = input.sizes().vec();
  shape.back() = weight.size(0);
  return (bias ? output.add(*bias) : output).view(shape);
}

}  // namespace farspan
