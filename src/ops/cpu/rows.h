#pragma once

#include <tuple>

#include "ops/formulas/matrix.h"

// Fused CPU kernels for one token's values, on the processor's widest SIMD target.
namespace farspan::kernel {

struct SoftmaxSums {
  float largest;
  float sum;  // of exp(logit - largest); NaN if any logit is not finite
  float target_logit;
};

template <typename Value>
struct RowKernels {
  // RMSNorm: out = in * rstd * weight. Returns rstd, which is 1 / sqrt(mean(in^2) + epsilon).
  float (*rms_norm)(const Value* in, const Value* weight, float epsilon, int64_t size, Value* out);
  // Writes `grad_in`, and accumulates into `grad_weight`.
  void (*rms_norm_backward)(const Value* in, const Value* weight, float rstd, const Value* grad_out,
                            int64_t size, Value* grad_in, float* grad_weight);

  // The rest are described in ops/kernels.h.
  void (*swiglu)(const Value* in, int64_t size, Value* out);
  void (*swiglu_backward)(const Value* in, const Value* grad_out, int64_t size, Value* grad_in);
  void (*rope)(const Value* in, const Value* cosines, const Value* sines, float sign, int64_t heads,
               int64_t half_dim, Value* out);
  SoftmaxSums (*softmax_sums)(const Value* logits, int64_t size, int64_t target);
  void (*logit_gradients)(Value* logits, int64_t size, int64_t target, float largest, float factor,
                          float scale);
};

std::tuple<RowKernels<float>, RowKernels<Bf16>> all_row_kernels();

template <typename Value>
RowKernels<Value> row_kernels() {
  return std::get<RowKernels<Value>>(all_row_kernels());
}

}  // namespace farspan::kernel
