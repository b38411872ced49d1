#include "optim/update_rule.h"

#include <ATen/ops/_foreach_add.h>
#include <ATen/ops/_foreach_copy.h>
#include <ATen/ops/_foreach_mul.h>
#include <ATen/ops/_fused_adamw.h>
#include <ATen/ops/full.h>

#include <cmath>

#include "base/hash.h"
#include "ops/cpu/adamw.h"
#include "ops/kernels.h"
#include "ops/tensors.h"
#include "ops/threads.h"
#include "ops/views.h"

namespace farspan {
namespace {

bool has_cpu_kernel(const OptimizerSpec& spec, const UpdatedTensor& tensor) {
  return spec.kind == OptimizerSpec::Kind::kAdamW && tensor.weights.is_cpu();
}

kernel::AdamWStep factors_of(const OptimizerSpec& spec, const OptimizerStep& step, bool decays) {
  const double decay = decays ? spec.weight_decay : 0;
  const auto correction = [&](double beta) {
    return spec.kind == OptimizerSpec::Kind::kAdamW ? 1 - std::pow(beta, step.update) : 1;
  };
  return {.grad_scale = static_cast<float>(step.grad_scale),
          .weight_scale = static_cast<float>(1 - step.learning_rate * decay),
          .first_share = static_cast<float>(1 - spec.beta1),
          .second_share = static_cast<float>(1 - spec.beta2),
          .step_size = static_cast<float>(step.learning_rate / correction(spec.beta1)),
          .root_scale = static_cast<float>(1 / std::sqrt(correction(spec.beta2))),
          .epsilon = static_cast<float>(spec.epsilon)};
}

void run_cpu_kernel(const OptimizerSpec& spec, const OptimizerStep& step,
                    const UpdatedTensor& tensor, bool is_preview) {
  const kernel::AdamWStep factors = factors_of(spec, step, tensor.decays);
  kernel::AdamWValues values{.weights = tensor.weights.data_ptr<float>(),
                             .gradients = tensor.gradient.const_data_ptr<float>(),
                             .first_moments = tensor.first_moment.data_ptr<float>(),
                             .second_moments = tensor.second_moment.data_ptr<float>(),
                             .is_preview = is_preview};
  if (tensor.copy.defined()) {
    with_value_type(tensor.copy, [&]<typename Value>(Value) {
      values.copy = matrix_of<Value>(tensor.copy).first;
    });
  }
  for_each_range(tensor.weights.numel(), 1 << 14,
                 [&](int64_t begin, int64_t end) { kernel::adamw(factors, values, begin, end); });
}

// Updates those of the tensors that decay, or those that do not.
void update_through_aten(const OptimizerSpec& spec, const OptimizerStep& step,
                         const std::vector<UpdatedTensor>& tensors, bool decays) {
  const auto all = [&](at::Tensor UpdatedTensor::* member, bool only_copied = false) {
    Tensors list;
    for (const UpdatedTensor& tensor : tensors) {
      if (tensor.decays == decays && (!only_copied || tensor.copy.defined()))
        list.push_back(tensor.*member);
    }
    return list;
  };
  const Tensors weights = all(&UpdatedTensor::weights);
  if (weights.empty()) return;
  const double decay = decays ? spec.weight_decay : 0;
  if (spec.kind == OptimizerSpec::Kind::kAdamW) {
    const auto scalar = [&](double value) { return at::full({}, value, weights[0].options()); };
    at::_fused_adamw_(
        weights, all(&UpdatedTensor::gradient), all(&UpdatedTensor::first_moment),
        all(&UpdatedTensor::second_moment), {},
        Tensors(weights.size(), scalar(static_cast<double>(step.update))), step.learning_rate,
        spec.beta1, spec.beta2, decay, spec.epsilon,
        /*amsgrad=*/false, /*maximize=*/false,
        step.grad_scale != 1 ? std::optional(scalar(1 / step.grad_scale)) : std::nullopt);
  } else {
    if (decay != 0) at::_foreach_mul_(weights, 1 - step.learning_rate * decay);
    at::_foreach_add_(weights, all(&UpdatedTensor::gradient),
                      -step.learning_rate * step.grad_scale);
  }
  if (const Tensors copies = all(&UpdatedTensor::copy, true); !copies.empty())
    at::_foreach_copy_(copies, all(&UpdatedTensor::weights, true));
}

}  // namespace

void apply_update(const OptimizerSpec& spec, const OptimizerStep& step,
                  const std::vector<UpdatedTensor>& tensors) {
  if (!tensors.empty() && has_cpu_kernel(spec, tensors.front())) {
    for (const UpdatedTensor& tensor : tensors) run_cpu_kernel(spec, step, tensor, false);
    return;
  }
  for (const bool decays : {true, false}) update_through_aten(spec, step, tensors, decays);
}

void preview_update(const OptimizerSpec& spec, const OptimizerStep& step, UpdatedTensor tensor) {
  if (has_cpu_kernel(spec, tensor)) return run_cpu_kernel(spec, step, tensor, true);
  for (at::Tensor* values :
       {&tensor.weights, &tensor.gradient, &tensor.first_moment, &tensor.second_moment}) {
    if (values->defined()) *values = values->clone();
  }
  update_through_aten(spec, step, {tensor}, tensor.decays);
}

void apply_compact_update(const OptimizerSpec& spec, const OptimizerStep& step,
                          const CompactTensor& tensor) {
  StoredValues gradient = tensor.gradient;
  if (gradient.is_plain()) {
    gradient =
        StoredValues::zeros(StorageFormat::kFp8, gradient.count(), gradient.data().options());
    gradient.assign(tensor.gradient.tensor());
  }
  const auto key = static_cast<uint32_t>(mix(tensor.seed, step.update) + tensor.first_index);
  Kernels::on(gradient.data().device())
      .update_compact({factors_of(spec, step, tensor.decays), key, tensor.master, gradient,
                       tensor.first_moment, tensor.second_moment});
}

}  // namespace farspan
