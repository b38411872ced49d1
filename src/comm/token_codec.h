#pragma once

#include <ATen/core/Tensor.h>

#include "ops/codec/wire.h"

// Note [Outliers]: in a pretrained model a few tokens, such as the first of each sample, hold
// values thousands of times those of the rest, and a few channels are large in every token. A block
// that meets one of them rounds all else to zero. So activations are taken apart first:
//
//   token = its coefficient * the largest token + each channel's centre + its scale * the remainder
//
// The tokens with the largest values travel exactly, and only the remainders go through the wire's
// blocks. Large tokens are nearly parallel, so the first term takes care of any number of them, and
// the size of a message depends only on its shape. docs/protocol.md has the bytes.
//
// Tensors are fp32 and [tokens, features], on any device. A NaN or an infinity makes every token
// that is not sent exactly NaN.
namespace farspan {

int64_t encoded_token_bytes(Wire wire, int64_t tokens, int64_t features);
void encode_tokens(Wire wire, const at::Tensor& values, const at::Tensor& bytes);
at::Tensor decode_tokens(Wire wire, const at::Tensor& bytes, int64_t tokens, int64_t features);

// The squared error of `decoded`, relative to a signal in which no token counts for much more than
// the median one, so that outliers cannot mask it. It is NaN if there is no signal.
at::Tensor relative_token_error(const at::Tensor& values, const at::Tensor& decoded);

}  // namespace farspan
