#pragma once

#include <array>
#include <optional>

#include "parallel/zero/parameter.h"
#include "parallel/zero/zero_spec.h"

namespace farspan {

// Only parameters of one kind can share a bucket.
struct BucketKind {
  bool trainable = true;
  std::optional<at::ScalarType> dtype;  // see Parameter
  bool quantized = false;

  static BucketKind of(const Parameter& parameter, const StorageSpec& storage);
  bool operator==(const BucketKind&) const = default;
};

// Which buffers of a bucket persist from step to step, and in which format. This is all that a ZeRO
// level and a StorageSpec mean.
struct StoragePolicy {
  static StoragePolicy of(const ZeroSpec& spec, int shards, const BucketKind& kind);

  bool trainable = true;
  at::ScalarType dtype = at::kFloat;  // of compute
  // A rank holds 1 / `shards` of the masters and of the optimizer state; from ZeRO-1. The masters
  // of frozen weights are just those weights, so only ZeRO-3 shards them.
  int shards = 1;
  // Otherwise they are gathered for as long as their unit runs; ZeRO-3, or FSDP.
  bool keeps_whole_weights = true;
  // Otherwise the whole fp32 gradient exists only from backward until it is reduced.
  bool keeps_whole_gradient = true;
  // Otherwise whole gradients accumulate until the step's last backward; below ZeRO-2.
  bool reduces_every_backward = false;
  bool sends_changes = false;  // see Note [Weight changes]

  // These two are by segment.
  std::array<StateFormats, 2> formats;
  // Whether the masters need memory of their own, or are a view of the whole weights.
  std::array<bool, 2> separates_masters{};

  // Note [Compact gradients]: gradients are still summed in fp32, over micro-batches and over
  // ranks, and only the step's finished sum is rounded to fp8. With one micro-batch, a bucket's
  // fp32 sum lives only from its backward until its reduction. With more, it lives all through the
  // step.
  bool has_compact_state() const { return formats[kMatrices].is_compact(); }
  // Quantized weights are gathered as they are stored, and decoded while their unit runs.
  bool is_quantized() const { return has_blocks(formats[kMatrices].master); }

  // Tensor-parallel ranks still have to add up their copies of a piece, so its gradient stays fp32.
  StorageFormat gradient_format(Segment segment, const Piece& piece) const {
    return piece.tp_replicas.count > 1 ? StorageFormat::kPlain : formats[segment].gradient;
  }
};

}  // namespace farspan
