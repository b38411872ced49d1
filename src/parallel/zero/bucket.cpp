#include "parallel/zero/bucket.h"

#include <utility>

#include "base/error.h"

namespace farspan {

Bucket::Bucket(std::string name, const std::vector<Parameter*>& parameters, const ZeroSpec& spec,
               const Mesh& mesh)
    : layout_(std::move(name), parameters, spec, mesh),
      weights_(layout_, spec.weights),
      gradients_(layout_, spec.gradients) {
  for (size_t slot = 0; slot < parameters.size(); ++slot) {
    Parameter& parameter = *parameters[slot];
    if (parameter.bucket_ != nullptr) {
      throw Error("{} is in two units; give a shared weight a unit of its own, and run it twice",
                  parameter.pieces().front().name);
    }
    parameter.bucket_ = this;
    parameter.slot_ = slot;
  }
}

std::vector<Slice> Bucket::slices() const {
  std::vector<Slice> slices;
  for (const BucketLayout::Part& part : layout_.parts) {
    Slice slice{.piece = part.piece, .formats = policy().formats[part.segment]};
    weights_.describe(part, slice);
    gradients_.describe(slices.size(), slice);
    slices.push_back(std::move(slice));
  }
  return slices;
}

void Bucket::preview(const Preview& fill) {
  if (!weights_.start_preview()) return;
  for (const Slice& slice : slices()) fill(slice);
}

at::Tensor Bucket::gradient_of(size_t slot) {
  if (before_gradient) before_gradient();
  return gradients_.sum_of(slot);
}

}  // namespace farspan
