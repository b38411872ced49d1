#include "models/native/decoder.h"

#include <ATen/ATen.h>

#include "base/hash.h"
#include "models/native/dropout.h"
#include "models/native/pointwise.h"
#include "ops/linear.h"
#include "ops/matmul.h"
#include "parallel/tensor/operators.h"
#include "parallel/tensor/vocabulary.h"

namespace farspan {
namespace {

at::Tensor adapter_linear(const at::Tensor& input, const at::Tensor& weight) {
  return is_faster_in_fp32(input) ? native_linear(input, weight, {}) : at::mm(input, weight.t());
}

void add_adapter_linear(const at::Tensor& output, const at::Tensor& input, const at::Tensor& weight,
                        double scale) {
  if (is_faster_in_fp32(input)) {
    output.add_(native_linear(input, weight, {}), scale);
  } else {
    output.addmm_(input, weight.t(), 1, scale);
  }
}

// With a layer number, each of these identifies a dropout on the residual stream.
enum Residual : uint8_t { kAfterEmbedding = 1, kAfterAttention, kAfterMlp };

// Runs a unit that takes one tensor and gives one.
template <typename Function>
at::Tensor run_unit(ShardedModel& model, int unit, const at::Tensor& input, BackwardMode mode,
                    const Function& function) {
  return model.run(
      unit, {input}, [function](const Tensors& inputs) { return Tensors{function(inputs[0])}; },
      mode)[0];
}

}  // namespace

Decoder::Decoder(ModelConfig config, LoraConfig lora, TensorParallelGroup& group,
                 const StageSpec& spec)
    : config_(std::move(config)),
      lora_(std::move(lora)),
      group_(group),
      spec_(spec),
      weights_(config_, lora_, group.rank(), group.size()) {}

std::vector<HopTensor> Decoder::hop_tensors() const {
  return {{config_.hidden_size, spec_.options.dtype().toScalarType()}};
}

Tensors Decoder::forward(ShardedModel& model, const Chunk& chunk, const MicroBatch& batch,
                         Tensors inputs) {
  const uint64_t step_key = mix(hash_text("dropout", spec_.seed), batch.step);
  std::vector<int64_t> lengths;
  std::vector<uint64_t> keys;
  for (const SampleInfo& sample : batch.samples) {
    lengths.push_back(sample.length);
    if (batch.training) keys.push_back(mix(step_key, sample.index));
  }
  const auto packing = std::make_shared<const PackedBatch>(config_, lengths, keys, spec_.options);
  return {run_chunk(model, chunk, packing, std::move(inputs.at(0)))};
}

at::Tensor Decoder::cross_entropy(ShardedModel& model, const Tensors& hidden,
                                  const at::Tensor& targets, double scale) {
  return run_unit(model, weights_.head_unit(), hidden.at(0), BackwardMode::kNeedsNothing,
                  [&](const at::Tensor& input) {
                    return farspan::cross_entropy(group_, head(), input, targets, scale);
                  });
}

void Decoder::generate(ShardedModel& model, const at::Tensor& prompt,
                       const NamedTensors& /*images*/, int64_t most, const TokenChooser& choose) {
  KvCache cache{prompt.numel() + most - 1};
  at::Tensor tokens = prompt;
  for (int64_t index = 0; index < most; ++index) {
    const std::optional<int64_t> token = choose(next_logits(model, tokens, cache));
    if (!token) return;
    tokens = at::tensor({*token});
  }
}

at::Tensor Decoder::next_logits(ShardedModel& model, const at::Tensor& tokens, KvCache& cache) {
  const auto packing = std::make_shared<const PackedBatch>(
      PackedBatch(config_, {tokens.numel()}, {}, spec_.options, &cache));
  const at::Tensor hidden =
      run_chunk(model, {{0, config_.num_layers}, true, true}, packing, tokens);
  cache.tokens += tokens.numel();
  return run_unit(model, weights_.head_unit(), hidden.slice(0, -1), BackwardMode::kReadsWeights,
                  [&](const at::Tensor& last) { return at::mm(last, head().value().t()); })[0];
}

// A recomputed block runs again in backward, so it shares the ownership of `packing`.
at::Tensor Decoder::run_chunk(ShardedModel& model, const Chunk& chunk,
                              const std::shared_ptr<const PackedBatch>& packing,
                              at::Tensor hidden) const {
  if (chunk.starts_model) {
    hidden = run_unit(model, DecoderWeights::kEmbeddingUnit, hidden, BackwardMode::kNeedsNothing,
                      [&](const at::Tensor& tokens) { return embedding(tokens, *packing); });
  }
  const BackwardMode mode =
      spec_.recompute ? BackwardMode::kRecomputes : BackwardMode::kReadsWeights;
  for (int64_t layer = chunk.layers.start; layer < chunk.layers.start + chunk.layers.length;
       ++layer) {
    hidden = run_unit(
        model, weights_.layer_unit(layer), hidden, mode,
        [this, layer, packing](const at::Tensor& input) { return block(layer, input, *packing); });
  }
  return hidden;
}

at::Tensor Decoder::embedding(const at::Tensor& tokens, const PackedBatch& packing) const {
  at::Tensor hidden = embed(group_, *weights_.embedding, tokens, config_.padding_token);
  if (weights_.positions) {
    const at::Tensor places = token_slice(packing.positions, group_.local_tokens(packing.tokens));
    hidden = hidden + weights_.positions->value().index_select(0, places);
  }
  return drop(hidden, config_.embedding_dropout, packing, mix(kAfterEmbedding, 0));
}

at::Tensor Decoder::block(int64_t layer, const at::Tensor& hidden,
                          const PackedBatch& packing) const {
  const BlockWeights& block = weights_.blocks[layer];
  const auto add = [&](const at::Tensor& sum, const at::Tensor& term, Residual place) {
    return sum + drop(term, config_.residual_dropout, packing, mix(place, layer));
  };
  at::Tensor result =
      add(hidden, attention(layer, norm(block.attention_norm, hidden), packing), kAfterAttention);
  result = add(result, mlp(block, norm(block.mlp_norm, result), packing), kAfterMlp);
  return layer + 1 == config_.num_layers ? norm(weights_.final_norm, result) : result;
}

at::Tensor Decoder::norm(const Norm& weights, const at::Tensor& hidden) const {
  if (!weights.weight) return hidden;
  const at::Tensor& weight = weights.weight->value();
  if (config_.layer_norm) {
    return at::layer_norm(hidden, weight.sizes(), weight, weights.bias->value(),
                          config_.norm_epsilon);
  }
  return rms_norm(hidden.flatten(0, -2), weight, config_.norm_epsilon).view(hidden.sizes());
}

// As in peft, each adapter drops its own values. Without dropout, they share one matmul.
at::Tensor Decoder::lora_down(const std::vector<Adapter>& adapters, const at::Tensor& hidden,
                              const PackedBatch& packing) const {
  Tensors parts;
  if (lora_.dropout == 0 || packing.keys.empty()) {
    for (const Adapter& adapter : adapters) parts.push_back(adapter.down.weight->value());
    return adapter_linear(hidden, at::cat(parts));
  }
  for (const Adapter& adapter : adapters) {
    parts.push_back(adapter_linear(drop(hidden, lora_.dropout, packing, adapter.place),
                                   adapter.down.weight->value()));
  }
  return at::cat(parts, 1);
}

// A LoRA adapter adds only its low-rank intermediate to the all-gather.
at::Tensor Decoder::column_parallel(const Projection& projection, const at::Tensor& hidden,
                                    const PackedBatch& packing) const {
  at::Tensor output = column_parallel_linear(group_, projection, hidden, packing.tokens);
  if (projection.adapters.empty()) return output;

  const Tensors middles =
      all_gather_tokens(group_, lora_down(projection.adapters, hidden, packing), packing.tokens)
          .split(lora_.rank, 1);
  for (size_t i = 0; i < middles.size(); ++i) {
    const Adapter& adapter = projection.adapters[i];
    add_adapter_linear(output.narrow(1, adapter.first_output, adapter.up->shape()[0]), middles[i],
                       adapter.up->value(), lora_.scale());
  }
  return output;
}

at::Tensor Decoder::row_parallel(const Projection& projection, const at::Tensor& features,
                                 const PackedBatch& packing) const {
  at::Tensor output = row_parallel_linear(group_, projection, features);
  for (const Adapter& adapter : projection.adapters) {
    at::Tensor input = features;
    if (lora_.dropout > 0 && !packing.keys.empty()) {
      // This rank has every token, and some of the features.
      input = dropout(features, lora_.dropout, packing.streams({0, packing.tokens}, adapter.place),
                      adapter.down.weight->pieces()[0].region.corner[1]);
    }
    output = output.clone();  // it may be a view, which must not change in place
    add_adapter_linear(output, row_parallel_linear(group_, adapter.down, input),
                       adapter.up->value(), lora_.scale());
  }
  return output;
}

at::Tensor Decoder::drop(const at::Tensor& hidden, double probability, const PackedBatch& packing,
                         uint64_t place) const {
  if (probability == 0 || packing.keys.empty()) return hidden;
  return dropout(hidden, probability, packing.streams(group_.local_tokens(packing.tokens), place));
}

at::Tensor Decoder::attention(int64_t layer, const at::Tensor& hidden,
                              const PackedBatch& packing) const {
  const BlockWeights& block = weights_.blocks[layer];
  const std::vector<Piece>& pieces = block.query_key_value.weight->pieces();
  const int64_t heads = pieces[0].region.extent[0] / config_.head_dim;
  const int64_t num_kv_heads = pieces[1].region.extent[0] / config_.head_dim;
  const AttentionSpec place{layer, pieces[0].region.corner[0] / config_.head_dim,
                            config_.windows[layer]};
  const Tensors parts = column_parallel(block.query_key_value, hidden, packing)
                            .unflatten(1, {-1, config_.head_dim})
                            .split_with_sizes({heads, num_kv_heads, num_kv_heads}, 1);
  const at::Tensor queries = norm(block.query_norm, parts[0]);
  const at::Tensor keys = norm(block.key_norm, parts[1]);
  return row_parallel(block.attention_out,
                      attend(queries, keys, parts[2], packing, config_.attention_dropout, place),
                      packing);
}

at::Tensor Decoder::mlp(const BlockWeights& block, const at::Tensor& hidden,
                        const PackedBatch& packing) const {
  const at::Tensor features = column_parallel(block.mlp_in, hidden, packing);
  if (config_.activation == Activation::kGatedSilu)
    return row_parallel(block.mlp_out, swiglu(features), packing);
  return row_parallel(block.mlp_out,
                      at::gelu(features, config_.activation == Activation::kGelu ? "none" : "tanh"),
                      packing);
}

}  // namespace farspan
