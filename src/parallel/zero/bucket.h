#pragma once

#include <functional>
#include <string>
#include <vector>

#include "parallel/zero/bucket_gradients.h"
#include "parallel/zero/bucket_weights.h"

namespace farspan {

// Parameters in flat memory, with their all-gather and their gradient reduction; the counterpart of
// FSDP's FlatParameter. Its StoragePolicy says what it keeps.
class Bucket {
 public:
  // Sets Slice::copy to what the coming update will make of the master, and changes nothing else.
  using Preview = std::function<void(const Slice&)>;

  // The parameters are of one BucketKind.
  Bucket(std::string name, const std::vector<Parameter*>& parameters, const ZeroSpec& spec,
         const Mesh& mesh);
  Bucket(const Bucket&) = delete;
  Bucket& operator=(const Bucket&) = delete;

  const StoragePolicy& policy() const { return layout_.policy; }
  BucketWeights& weights() { return weights_; }
  BucketGradients& gradients() { return gradients_; }

  // One for each piece, perhaps of no values.
  std::vector<Slice> slices() const;

  at::Tensor value_of(const Parameter& parameter) const {
    return weights_.value_of(parameter.slot_);
  }
  // value_of() gives the preview from now on; see Note [Previews].
  void preview(const Preview& fill);

  // The fp32 sum to which backward adds a parameter's gradient.
  at::Tensor gradient_of(size_t slot);
  std::function<void()> before_gradient;  // if set, gradient_of() calls it first

 private:
  BucketLayout layout_;
  BucketWeights weights_;
  BucketGradients gradients_;
};

}  // namespace farspan
