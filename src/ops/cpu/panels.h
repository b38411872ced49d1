#pragma once

#include "ops/formulas/matrix.h"

// Packs the operands of a weight's gradient for oneDNN's micro-kernel; see Note [Words]. They have
// a row for each token, and the matmul sums over the tokens.
namespace farspan::kernel {

// Whether the processor has AVX-512's bf16 instructions.
bool has_bf16_instructions();

// Packing writes zeros up to a multiple of this many words in each dimension.
constexpr int64_t kPanelStep = 16;

// They are null without AVX-512.
struct PanelKernels {
  using Pack = void (*)(Matrix<Bf16> from, int64_t tokens, int64_t features, Matrix<float> to);
  Pack pack_left;   // to [features, tokens / 2] words
  Pack pack_right;  // to [tokens / 2, features] words
};
PanelKernels panel_kernels();

}  // namespace farspan::kernel
