#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "ops/stored_values.h"

// The arithmetic of AdamW and SGD. A CPU takes each tensor in one pass. A GPU takes all plain ones
// in a few calls.
namespace farspan {

struct OptimizerSpec {
  enum class Kind : uint8_t { kAdamW, kSgd };
  Kind kind = Kind::kAdamW;
  double weight_decay = 0;  // skips tensors of fewer than two dimensions
  double beta1 = 0.9;
  double beta2 = 0.999;
  double epsilon = 1e-8;
};

struct OptimizerStep {
  double learning_rate = 0;
  double grad_scale = 1;  // multiplies each gradient, which is how it is clipped
  int64_t update = 1;     // counts from 1
};

// Flat tensors of one length. All but `copy` are fp32.
struct UpdatedTensor {
  at::Tensor weights;
  at::Tensor gradient;      // an update may overwrite it
  at::Tensor first_moment;  // undefined for SGD
  at::Tensor second_moment;
  at::Tensor copy;  // if defined, it also gets the new weights
  bool decays = false;
};

// The same with compact state. A gradient that is still fp32 is first rounded to fp8.
struct CompactTensor {
  StoredValues master;
  StoredValues gradient;
  StoredValues first_moment;
  StoredValues second_moment;
  bool decays = false;
  // With the update's number, these two seed Note [Stochastic rounding].
  uint64_t seed = 0;
  int64_t first_index = 0;
};

void apply_update(const OptimizerSpec& spec, const OptimizerStep& step,
                  const std::vector<UpdatedTensor>& tensors);
// Writes only `copy`, with the bits that apply_update() would.
void preview_update(const OptimizerSpec& spec, const OptimizerStep& step, UpdatedTensor tensor);
void apply_compact_update(const OptimizerSpec& spec, const OptimizerStep& step,
                          const CompactTensor& tensor);

}  // namespace farspan
