#include "models/native/attention.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/_flash_attention_forward.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/scaled_dot_product_attention.h>
#include <ATen/ops/tensor.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include "base/hash.h"
#include "models/native/cpu_attention.h"
#include "models/native/dropout.h"
#include "ops/autograd.h"
#include "ops/kernels.h"
#include "ops/views.h"

namespace farspan {
namespace {

at::Tensor apply_rope(const at::Tensor& heads, const at::Tensor& cosines, const at::Tensor& sines,
                      float sign) {
  const at::Tensor result = heads.new_empty(heads.sizes());
  Kernels::on(heads.device()).rope(heads, cosines, sines, sign, result);
  return result;
}

at::Tensor with_rope(const at::Tensor& heads, const PackedBatch& packing) {
  if (!packing.cosines.defined()) return heads;
  return differentiable({heads}, [&] {
    return ForwardResult{{apply_rope(heads, packing.cosines, packing.sines, 1)},
                         {packing.cosines, packing.sines},
                         [](const Tensors& saved, const Tensors& gradients) {
                           return Tensors{apply_rope(gradients[0], saved[0], saved[1], -1)};
                         }};
  })[0];
}

// [query, key]: true where the query may attend to the key. The queries are the last tokens.
at::Tensor causal_mask(const at::Tensor& queries, const at::Tensor& keys, int64_t window) {
  const int64_t past = keys.size(2) - queries.size(2);
  at::Tensor mask =
      at::ones({queries.size(2), keys.size(2)}, queries.options().dtype(at::kBool)).tril_(past);
  return window > 0 ? mask.triu_(past - window + 1) : mask;
}

at::Tensor repeat_kv(const at::Tensor& kv_heads, const at::Tensor& queries) {
  const int64_t group = queries.size(1) / kv_heads.size(1);
  return group == 1 ? kv_heads : kv_heads.repeat_interleave(group, 1);
}

at::Tensor attend_sdpa(const at::Tensor& queries, const at::Tensor& keys, const at::Tensor& values,
                       int64_t window) {
  const bool is_causal = queries.size(2) == keys.size(2) && (window == 0 || window >= keys.size(2));
  // The fused GPU kernel that handles masks and fp32 does not support GQA, and the unfused fallback
  // saves all scores for backward. So the KV heads are repeated in those cases.
  const bool expand_kv = !queries.is_cpu() && (!is_causal || queries.scalar_type() == at::kFloat);
  return at::scaled_dot_product_attention(
      queries, expand_kv ? repeat_kv(keys, queries) : keys,
      expand_kv ? repeat_kv(values, queries) : values,
      is_causal ? std::nullopt : std::optional(causal_mask(queries, keys, window)), 0,
      /*is_causal=*/is_causal, {}, /*enable_gqa=*/true);
}

// Appends `keys` and `values` to the cache, and replaces them with all that it now holds.
void append_kv_cache(KvCache& cache, int64_t layer, at::Tensor& keys, at::Tensor& values) {
  if (std::ssize(cache.layers) == layer) {
    cache.layers.push_back(keys.new_empty({2, 1, keys.size(1), cache.capacity, keys.size(3)}));
  }
  const at::Tensor both = cache.layers[layer].narrow(3, 0, cache.tokens + keys.size(2));
  both.slice(3, cache.tokens).copy_(at::stack({keys, values}));
  keys = both[0];
  values = both[1];
}

// SDPA's dropout draws from a global generator, which would make the masks depend on the layout, so
// this computes attention unfused. The inputs are [sample, head, token, head_dim].
at::Tensor attend_with_dropout(const at::Tensor& queries, const at::Tensor& keys,
                               const at::Tensor& values, double probability,
                               std::span<const uint64_t> sample_keys, AttentionSpec place) {
  const int64_t heads = queries.size(1);
  const int64_t length = queries.size(2);
  std::vector<uint64_t> streams;
  for (const uint64_t sample : sample_keys) {
    for (int64_t head = 0; head < heads; ++head) {
      const uint64_t stream = mix(mix(sample, place.layer), place.first_head + head);
      for (int64_t query = 0; query < length; ++query) streams.push_back(mix(stream, query));
    }
  }
  const at::Tensor masked = causal_mask(queries, keys, place.window).logical_not_();
  const at::Tensor scores =
      queries.matmul(repeat_kv(keys, queries).mT()) / std::sqrt(queries.size(3));
  const at::Tensor probs = scores.masked_fill(masked, -std::numeric_limits<double>::infinity())
                               .softmax(-1, at::kFloat)
                               .to(queries.scalar_type());
  return dropout(probs, probability, streams).matmul(repeat_kv(values, queries));
}

at::Tensor attend_through_aten(const at::Tensor& queries, const at::Tensor& keys,
                               const at::Tensor& values, const PackedBatch& packing,
                               double dropout_probability, AttentionSpec place) {
  // Consecutive samples of equal length form a run, which the kernel takes as one batch.
  std::vector<int64_t> run_samples;
  std::vector<int64_t> run_tokens;
  for (size_t sample = 0; sample < packing.lengths.size(); ++sample) {
    if (sample == 0 || packing.lengths[sample] != packing.lengths[sample - 1]) {
      run_samples.push_back(0);
      run_tokens.push_back(0);
    }
    ++run_samples.back();
    run_tokens.back() += packing.lengths[sample];
  }
  const auto runs_of = [&](const at::Tensor& packed) {
    Tensors runs = run_samples.size() == 1 ? Tensors{packed} : packed.split_with_sizes(run_tokens);
    for (size_t i = 0; i < runs.size(); ++i) {
      runs[i] = runs[i].unflatten(0, {run_samples[i], -1}).transpose(1, 2);
    }
    return runs;
  };
  const Tensors query_runs = runs_of(queries);
  Tensors key_runs = runs_of(keys);
  Tensors value_runs = runs_of(values);
  if (packing.cache != nullptr)
    append_kv_cache(*packing.cache, place.layer, key_runs[0], value_runs[0]);

  Tensors results;
  for (size_t i = 0, sample = 0; i < run_samples.size(); sample += run_samples[i++]) {
    const at::Tensor result =
        dropout_probability > 0
            ? attend_with_dropout(query_runs[i], key_runs[i], value_runs[i], dropout_probability,
                                  std::span(packing.keys).subspan(sample, run_samples[i]), place)
            : attend_sdpa(query_runs[i], key_runs[i], value_runs[i], place.window);
    results.push_back(result.transpose(1, 2).reshape({run_tokens[i], -1}));
  }
  return results.size() == 1 ? results[0] : at::cat(results);
}

// SDPA takes one call for each length, and a dense mask for a window. On recent GPUs it also has
// cuDNN build a plan for each new shape. That pays only for several samples of one length, which
// come from text that is cut evenly, and so come again.
bool suits_flash_attention(const at::Tensor& queries, const PackedBatch& packing, int64_t window) {
  constexpr int64_t kMostHeadDim = 192;  // for which every GPU has a backward
  if (queries.scalar_type() != at::kBFloat16 || queries.size(2) % 8 != 0 ||
      queries.size(2) > kMostHeadDim)
    return false;
  const auto [shortest, longest] = std::ranges::minmax(packing.lengths);
  return packing.lengths.size() == 1 || shortest != longest || (window > 0 && window < longest);
}

// FlashAttention's variable-length form, which takes all samples in one call.
at::Tensor attend_packed(const Tensors& in, const PackedBatch& packing, int64_t window) {
  const int64_t longest = std::ranges::max(packing.lengths);
  const auto reach = [&](int64_t keys) { return window > 0 ? std::optional(keys) : std::nullopt; };
  return std::get<0>(at::_flash_attention_forward(
      in[0], in[1], in[2], packing.boundaries, packing.boundaries, longest, longest,
      /*dropout_p=*/0, /*is_causal=*/true, /*return_debug_mask=*/false, /*scale=*/std::nullopt,
      /*window_size_left=*/reach(window - 1), /*window_size_right=*/reach(0)));
}

}  // namespace

at::Tensor attend(const at::Tensor& queries, const at::Tensor& keys, const at::Tensor& values,
                  const PackedBatch& packing, double dropout_probability, AttentionSpec place) {
  const Tensors in{
      with_rope(queries, packing), with_rope(keys, packing),
      // Cloned, or backward would keep alive the pre-RoPE queries and keys in the same storage.
      packing.cosines.defined() ? values.clone(at::MemoryFormat::Contiguous) : values};
  if (packing.keys.empty()) dropout_probability = 0;
  if (dropout_probability == 0 && packing.cache == nullptr) {
    if (queries.is_cpu() && std::ranges::all_of(in, suits_kernels))
      return attend_on_cpu(in[0], in[1], in[2], packing.lengths, place.window).flatten(1);
    if (!queries.is_cpu() && suits_flash_attention(queries, packing, place.window))
      return attend_packed(in, packing, place.window).flatten(1);
  }
  return attend_through_aten(in[0], in[1], in[2], packing, dropout_probability, place);
}

}  // namespace farspan
