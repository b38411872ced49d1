#include "optim/optimizer.h"

#include "base/hash.h"

namespace farspan {
namespace {

bool is_decayed(const Piece& piece) {
  return piece.region.shape.size() >= 2;
}

}  // namespace

Optimizer::Optimizer(ShardedModel& model, const OptimizerSpec& spec) : model_(model), spec_(spec) {
  const at::TensorOptions options = at::dtype(at::kFloat).device(model.mesh().context.device());
  for (const Slice& slice : model.slices()) {
    const bool has = spec.kind == OptimizerSpec::Kind::kAdamW && slice.gradient.defined();
    const auto moment = [&](StorageFormat format) {
      return has ? StoredValues::zeros(format, slice.master.count(), options) : StoredValues();
    };
    if (slice.master.count() > 0) slice_of_[slice.master.data().const_data_ptr()] = exp_avg_.size();
    exp_avg_.push_back(moment(slice.formats.first_moment));
    exp_avg_sq_.push_back(moment(slice.formats.second_moment));
  }
}

UpdatedTensor Optimizer::tensors_of(size_t slice) const {
  const Slice& own = model_.slices()[slice];
  return {own.master.tensor(),
          own.gradient.tensor(),
          exp_avg_[slice].tensor(),
          exp_avg_sq_[slice].tensor(),
          own.cast,
          is_decayed(own.piece)};
}

CompactTensor Optimizer::compact_tensors_of(size_t slice) const {
  const Slice& own = model_.slices()[slice];
  return {own.master,
          own.gradient,
          exp_avg_[slice],
          exp_avg_sq_[slice],
          is_decayed(own.piece),
          hash_text(own.piece.name),
          own.piece.region.begin};
}

void Optimizer::step(const OptimizerStep& step) {
  const std::vector<bool> is_used = were_used(model_.slices());
  std::vector<UpdatedTensor> tensors;
  for (size_t i = 0; i < is_used.size(); ++i) {
    const Slice& slice = model_.slices()[i];
    if (!is_used[i] || slice.master.count() == 0) continue;
    if (slice.formats.is_compact()) {
      apply_compact_update(spec_, step, compact_tensors_of(i));
    } else {
      tensors.push_back(tensors_of(i));
    }
  }
  apply_update(spec_, step, tensors);
  model_.on_masters_changed(Casts::kWritten);
}

void Optimizer::preview(const OptimizerStep& step, const Slice& slice) const {
  if (slice.master.count() == 0 || !slice.has_gradient()) {
    slice.copy.copy_(slice.master.tensor());
    return;
  }
  UpdatedTensor tensors = tensors_of(slice_of_.at(slice.master.tensor().const_data_ptr()));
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
  int64_t bytes = 0;
  for (size_t i = 0; i < exp_avg_.size(); ++i)
    bytes += exp_avg_[i].nbytes() + exp_avg_sq_[i].nbytes();
  return bytes;
}

}  // namespace farspan
