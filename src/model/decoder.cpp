#include "model/decoder.h"

#include <ATen/TensorOperators.h>

#include <utility>

#include "model/pointwise.h"
#include "split/vocabulary.h"

namespace farspan {

Decoder::Decoder(ModelConfig config, TensorGroup& group)
    : config_(std::move(config)), group_(group), weights_(config_, group.rank(), group.size()) {}

at::Tensor Decoder::embedding(const at::Tensor& tokens, bool apart) {
  const Parameter& table = *weights_.embedding;
  if (apart && config_.tied && table.value().requires_grad() && !deferred_gradient_.defined()) {
    deferred_gradient_ = table.value().new_zeros(table.shape(), at::kFloat);
  }
  return embed(group_, table, tokens, config_.padding_token, deferred_gradient_);
}

void Decoder::add_deferred_gradient() {
  if (!deferred_gradient_.defined()) return;
  weights_.embedding->gradient().add_(std::exchange(deferred_gradient_, {}));
}

at::Tensor Decoder::block(int64_t layer, const at::Tensor& hidden, const Packing& packing) const {
  const BlockWeights& block = weights_.blocks[layer];
  at::Tensor result = hidden + attention(layer, norm(*block.attention_norm, hidden), packing);
  result = result + mlp(block, norm(*block.mlp_norm, result), packing.tokens);
  return layer + 1 == config_.layers ? norm(*weights_.final_norm, result) : result;
}

at::Tensor Decoder::loss(const at::Tensor& hidden, const at::Tensor& targets, double scale) const {
  const Parameter& table = weights_.head ? *weights_.head : *weights_.embedding;
  return cross_entropy(group_, table, hidden, targets, scale);
}

at::Tensor Decoder::norm(const Parameter& weight, const at::Tensor& hidden) const {
  return rms_norm(hidden, weight.value(), config_.norm_epsilon);
}

at::Tensor Decoder::attention(int64_t layer, const at::Tensor& hidden,
                              const Packing& packing) const {
  const BlockWeights& block = weights_.blocks[layer];
  const std::vector<Piece>& pieces = block.query_key_value.weight->pieces();
  const int64_t heads = pieces[0].region.extent[0] / config_.head_width;
  const int64_t key_heads = pieces[1].region.extent[0] / config_.head_width;
  const AttentionPlace place{layer, pieces[0].region.corner[0] / config_.head_width};

  const Tensors parts = column_linear(group_, block.query_key_value, hidden, packing.tokens)
                            .unflatten(1, {-1, config_.head_width})
                            .split_with_sizes({heads, key_heads, key_heads}, 1);
  return row_linear(
      group_, block.attention_out,
      attend(parts[0], parts[1], parts[2], packing, config_.attention_dropout, place));
}

at::Tensor Decoder::mlp(const BlockWeights& block, const at::Tensor& hidden, int64_t tokens) const {
  return row_linear(group_, block.down,
                    swiglu(column_linear(group_, block.gate_up, hidden, tokens)));
}

}  // namespace farspan
