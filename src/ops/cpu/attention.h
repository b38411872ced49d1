#pragma once

#include <tuple>

#include "ops/formulas/matrix.h"

// Causal attention for one head of one sample. Unlike ATen's CPU kernel, it skips almost all of the
// scores that the mask would hide. The softmax and all sums are in fp32. The matmuls of bf16
// tensors use the processor's bf16 instructions, if it has them.
namespace farspan::kernel {

// The tensors of one head, or their gradients, each [tokens, head_dim].
template <typename Value>
struct Head {
  Matrix<Value> queries;
  Matrix<Value> keys;
  Matrix<Value> values;
  Matrix<Value> out;
};

struct HeadShape {
  int64_t tokens;
  int64_t head_dim;
  int64_t window;  // sliding window: keys that a query sees, its own included; 0 for all
};

template <typename Value>
struct AttentionKernels {
  // Writes `head.out`, and for each token the logsumexp of its scores, which backward needs.
  void (*forward)(HeadShape shape, const Head<Value>& head, float* logsumexp);
  // Reads `gradients.out`, and writes the other three.
  void (*backward)(HeadShape shape, const Head<Value>& head, const float* logsumexp,
                   const Head<Value>& gradients);
};

std::tuple<AttentionKernels<float>, AttentionKernels<Bf16>> all_attention_kernels();

template <typename Value>
AttentionKernels<Value> attention_kernels() {
  return std::get<AttentionKernels<Value>>(all_attention_kernels());
}

}  // namespace farspan::kernel
