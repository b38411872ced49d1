#include "optim/optimizer.h"

#include <ATen/ops/_fused_adamw.h>
#include <ATen/ops/full.h>
#include <ATen/ops/zeros_like.h>
#include <algorithm>
#include <functional>

namespace farspan {

Optimizer::Optimizer(ShardedModel& model, const OptimizerSpec& spec) : model_(model), spec_(spec) {
  for (const Slice& slice : model.slices()) {
    const bool has = spec.kind == OptimizerSpec::Kind::kAdamW && slice.gradient.defined();
    exp_avg_.push_back(has ? at::zeros_like(slice.master) : at::Tensor());
    exp_avg_sq_.push_back(has ? at::zeros_like(slice.master) : at::Tensor());
  }
}

void Optimizer::step(double learning_rate, double grad_scale, int64_t update) {
  const at::TensorOptions scalar = at::dtype(at::kFloat).device(model_.mesh().context.device());
  const at::Tensor count = at::full({}, static_cast<double>(update), scalar);
  std::optional<at::Tensor> divisor;
  if (grad_scale != 1) divisor = at::full({}, 1 / grad_scale, scalar);

  const std::vector<Slice>& slices = model_.slices();
  // All are read before any update is launched, so that a GPU has no work to wait for.
  std::vector<bool> is_used(slices.size());
  std::transform(slices.begin(), slices.end(), is_used.begin(), std::mem_fn(&Slice::has_gradient));
  for (size_t i = 0; i < slices.size(); ++i) {
    const Slice& slice = slices[i];
    if (!is_used[i]) continue;
    const double decay = slice.piece.region.shape.size() >= 2 ? spec_.weight_decay : 0;
    if (spec_.kind == OptimizerSpec::Kind::kAdamW) {
      at::_fused_adamw_(slice.master, slice.gradient, exp_avg_[i], exp_avg_sq_[i], {}, count,
                        learning_rate, spec_.beta1, spec_.beta2, decay, spec_.epsilon,
                        /*amsgrad=*/false, /*maximize=*/false, divisor);
    } else {
      if (decay != 0) slice.master.mul_(1 - learning_rate * decay);
      slice.master.add_(slice.gradient, -learning_rate * grad_scale);
    }
  }
  model_.on_masters_changed();
}

std::vector<StatePart> Optimizer::state() const {
  std::vector<StatePart> parts;
  const std::vector<Slice>& slices = model_.slices();
  for (size_t i = 0; i < slices.size(); ++i) {
    if (!slices[i].gradient.defined()) continue;
    parts.push_back({slices[i].piece, StateRole::kWeight, slices[i].master});
    if (slices[i].copy.defined())
      parts.push_back({slices[i].piece, StateRole::kWeightCopy, slices[i].copy});
    if (!exp_avg_[i].defined()) continue;
    parts.push_back({slices[i].piece, StateRole::kFirstMoment, exp_avg_[i]});
    parts.push_back({slices[i].piece, StateRole::kSecondMoment, exp_avg_sq_[i]});
  }
  return parts;
}

int64_t Optimizer::state_bytes() const {
  size_t bytes = 0;
  for (const at::Tensor& moment : exp_avg_) bytes += moment.defined() ? moment.nbytes() : 0;
  return 2 * static_cast<int64_t>(bytes);
}

}  // namespace farspan
