#include "optim/optimizer.h"

#include <ATen/ops/_fused_adamw.h>
#include <ATen/ops/full.h>
#include <ATen/ops/zeros_like.h>
#include <algorithm>
#include <functional>

namespace farspan {
namespace {

// A preview works on copies of this many values, which fit in a CPU's cache. It is a multiple of
// every vector width, so each value meets the same instructions as in the real step.
constexpr int64_t kPreviewValues = int64_t{1} << 15;

// The arithmetic of one step.
class UpdateRule {
 public:
  UpdateRule(const OptimizerSpec& spec, const OptimizerStep& step, c10::Device device)
      : spec_(spec), step_(step) {
    const at::TensorOptions scalar = at::dtype(at::kFloat).device(device);
    count_ = at::full({}, static_cast<double>(step.update), scalar);
    if (step.grad_scale != 1) divisor_ = at::full({}, 1 / step.grad_scale, scalar);
  }

  // `values` are the weight, its gradient and, for AdamW, its two moments. Any of them may change.
  void apply(const Piece& piece, const Tensors& values) const {
    const double decay = piece.region.shape.size() >= 2 ? spec_.weight_decay : 0;
    if (spec_.kind == OptimizerSpec::Kind::kAdamW) {
      at::_fused_adamw_(values[0], values[1], values[2], values[3], {}, count_, step_.learning_rate,
                        spec_.beta1, spec_.beta2, decay, spec_.epsilon, /*amsgrad=*/false,
                        /*maximize=*/false, divisor_);
    } else {
      if (decay != 0) values[0].mul_(1 - step_.learning_rate * decay);
      values[0].add_(values[1], -step_.learning_rate * step_.grad_scale);
    }
  }

 private:
  OptimizerSpec spec_;
  OptimizerStep step_;
  at::Tensor count_;
  std::optional<at::Tensor> divisor_;
};

}  // namespace

Optimizer::Optimizer(ShardedModel& model, const OptimizerSpec& spec) : model_(model), spec_(spec) {
  for (const Slice& slice : model.slices()) {
    const bool has = spec.kind == OptimizerSpec::Kind::kAdamW && slice.gradient.defined();
    if (slice.master.numel() > 0) slice_of_[slice.master.const_data_ptr()] = exp_avg_.size();
    exp_avg_.push_back(has ? at::zeros_like(slice.master) : at::Tensor());
    exp_avg_sq_.push_back(has ? at::zeros_like(slice.master) : at::Tensor());
  }
}

void Optimizer::step(const OptimizerStep& step) {
  const UpdateRule rule(spec_, step, model_.mesh().context.device());
  const std::vector<Slice>& slices = model_.slices();
  // All are read before any update is launched, so that a GPU has no work to wait for.
  std::vector<bool> is_used(slices.size());
  std::transform(slices.begin(), slices.end(), is_used.begin(), std::mem_fn(&Slice::has_gradient));
  for (size_t i = 0; i < slices.size(); ++i) {
    const Slice& slice = slices[i];
    if (is_used[i])
      rule.apply(slice.piece, {slice.master, slice.gradient, exp_avg_[i], exp_avg_sq_[i]});
  }
  model_.on_masters_changed();
}

void Optimizer::preview(const OptimizerStep& step, const Slice& slice) const {
  const int64_t count = slice.master.numel();
  if (count == 0 || !slice.has_gradient()) {
    slice.copy.copy_(slice.master);
    return;
  }
  const UpdateRule rule(spec_, step, slice.master.device());
  Tensors state{slice.master, slice.gradient};
  const bool is_adam = spec_.kind == OptimizerSpec::Kind::kAdamW;
  if (const size_t i = slice_of_.at(slice.master.const_data_ptr()); is_adam)
    state.insert(state.end(), {exp_avg_[i], exp_avg_sq_[i]});
  // ATen's threads may split SGD's kernels anywhere, so those must be given the same length.
  const int64_t length = is_adam && slice.master.is_cpu() ? kPreviewValues : count;
  for (int64_t first = 0; first < count; first += length) {
    Tensors values;
    for (const at::Tensor& all : state)
      values.push_back(all.slice(0, first, first + length).clone());
    rule.apply(slice.piece, values);
    slice.copy.slice(0, first, first + length).copy_(values[0]);
  }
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
