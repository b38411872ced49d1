#include "parallel/zero/storage_policy.h"

namespace farspan {

// Frozen vectors join the quantized matrices, so that one transfer gathers both.
BucketKind BucketKind::of(const Parameter& parameter, const StorageSpec& storage) {
  const bool quantizes =
      storage.quantization != StorageFormat::kPlain && !parameter.trainable() && !parameter.dtype;
  return {parameter.trainable(), parameter.dtype,
          quantizes && (parameter.quantizable || !parameter.is_matrix())};
}

StoragePolicy StoragePolicy::of(const ZeroSpec& spec, int shards, const BucketKind& kind) {
  using enum StorageFormat;
  const int zero = shards > 1 && (kind.trainable || spec.zero == 3) ? spec.zero : 0;
  const bool is_compact = kind.trainable && spec.storage.compact_state;
  StoragePolicy policy{
      .trainable = kind.trainable,
      .dtype = kind.dtype.value_or(spec.dtype),
      .shards = zero > 0 ? shards : 1,
      .keeps_whole_weights = zero < 3,
      .keeps_whole_gradient = zero < 2 && !is_compact,
      .reduces_every_backward = zero >= 2,
      .sends_changes = (zero == 1 || zero == 2) && spec.weights.wire == Wire::kInt4};

  if (is_compact) {
    policy.formats[kMatrices] = {policy.dtype == at::kBFloat16 ? kCorrectedBf16 : kPlain, kFp8,
                                 kSquareRoot8, kFourthRoot8};
  } else if (kind.quantized) {
    policy.formats[kMatrices].master = spec.storage.quantization;
  }
  for (const Segment segment : kSegments) {
    const bool computes_with_masters = !kind.trainable || policy.dtype == at::kFloat ||
                                       policy.formats[segment].master == kCorrectedBf16;
    const bool arrives_rounded =
        zero > 0 && segment == kMatrices && spec.weights.wire != Wire::kExact;
    policy.separates_masters[segment] =
        !policy.keeps_whole_weights || !computes_with_masters || arrives_rounded;
  }
  return policy;
}

}  // namespace farspan
