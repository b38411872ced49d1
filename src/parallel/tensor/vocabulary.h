#pragma once

#include <optional>

#include "parallel/tensor/sequence.h"
#include "parallel/zero/parameter.h"

// Megatron's vocabulary-parallel embedding and cross-entropy. `weight` is this rank's rows of a
// [vocab_size, hidden_size] matrix.
namespace farspan {

// From all the `tokens` to the embeddings of this rank's part of them. As in torch.nn.Embedding,
// the `padding` token adds nothing to the gradient. Forward is a reduce-scatter, and backward an
// all-gather that does not read the weight.
at::Tensor embed(TensorParallelGroup& group, const Parameter& weight, const at::Tensor& tokens,
                 std::optional<int64_t> padding);

// `scale` times the summed cross-entropy of the `targets` that are not negative, on every rank.
// `hidden` is this rank's tokens. Logits exist only for a chunk of tokens at a time, so the
// gradients are computed in forward: the weight's is added at once, and backward must start from
// this very loss. Forward is an all-gather and a reduce-scatter, and backward does not read the
// weight.
at::Tensor cross_entropy(TensorParallelGroup& group, const Parameter& weight,
                         const at::Tensor& hidden, const at::Tensor& targets, double scale);

}  // namespace farspan
