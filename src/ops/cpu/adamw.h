#pragma once

#include <variant>

#include "ops/formulas/adamw_step.h"
#include "ops/formulas/matrix.h"

// Clipping, AdamW and the cast to the compute dtype, in one pass over memory. A value's result does
// not depend on its position, so a tensor may be split anywhere.
namespace farspan::kernel {

struct AdamWValues {
  float* weights;
  const float* gradients;
  float* first_moments;
  float* second_moments;
  std::variant<std::monostate, float*, Bf16*> copy;  // also gets the new weights
  bool is_preview;                                   // then nothing but `copy` is written
};

// Updates the values in [begin, end).
void adamw(const AdamWStep& step, const AdamWValues& values, int64_t begin, int64_t end);

}  // namespace farspan::kernel
