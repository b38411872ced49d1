#include "optim/optimizer.h"

#include <ATen/ops/zeros_like.h>

namespace farspan {

Optimizer::Optimizer(ShardedModel& model, const OptimizerSpec& spec) : model_(model), spec_(spec) {
  for (const Slice& slice : model.slices()) {
    const bool has = spec.kind == OptimizerSpec::Kind::kAdamW && slice.gradient.defined();
    if (slice.master.numel() > 0) slice_of_[slice.master.const_data_ptr()] = exp_avg_.size();
    exp_avg_.push_back(has ? at::zeros_like(slice.master) : at::Tensor());
    exp_avg_sq_.push_back(has ? at::zeros_like(slice.master) : at::Tensor());
  }
}

UpdatedTensor Optimizer::tensors_of(size_t slice) const {
  const Slice& own = model_.slices()[slice];
  return {own.master,         own.gradient, exp_avg_[slice],
          exp_avg_sq_[slice], own.cast,     /*decays=*/own.piece.region.shape.size() >= 2};
}

void Optimizer::step(const OptimizerStep& step) {
  const std::vector<bool> is_used = were_used(model_.slices());
  std::vector<UpdatedTensor> tensors;
  for (size_t i = 0; i < is_used.size(); ++i) {
    if (is_used[i] && model_.slices()[i].master.numel() > 0) tensors.push_back(tensors_of(i));
  }
  apply_update(spec_, step, tensors);
  model_.on_masters_changed(Casts::kWritten);
}

void Optimizer::preview(const OptimizerStep& step, const Slice& slice) const {
  if (slice.master.numel() == 0 || !slice.has_gradient()) {
    slice.copy.copy_(slice.master);
    return;
  }
  UpdatedTensor tensors = tensors_of(slice_of_.at(slice.master.const_data_ptr()));
  tensors.copy = slice.copy;
  preview_update(spec_, step, tensors);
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
