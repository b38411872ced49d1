#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "models/native/config.h"
#include "parallel/piece.h"

namespace farspan {

// The KV cache of one sample during generation.
struct KvCache {
  int64_t capacity = 0;
  int64_t tokens = 0;  // cached by earlier forward passes
  // One per layer that has run: [2 (keys, values), 1, KV head, capacity, head_dim].
  std::vector<at::Tensor> layers;
};

// Describes a micro-batch whose samples are packed end to end, with no padding.
struct PackedBatch {
  std::vector<int64_t> lengths;  // tokens per sample, never 0
  std::vector<uint64_t> keys;    // each sample's RNG key; empty means no dropout
  KvCache* cache;                // or null
  int64_t tokens = 0;
  at::Tensor positions;   // [token]
  at::Tensor boundaries;  // [sample + 1], int32: each sample's first token, and then the end
  at::Tensor cosines;     // [token, 1, head_dim / 2], for RoPE
  at::Tensor sines;

  PackedBatch(const ModelConfig& config, std::vector<int64_t> sample_lengths,
              std::vector<uint64_t> sample_keys, at::TensorOptions options,
              KvCache* past = nullptr);

  // A dropout key for each token in `part`. `place` identifies the dropout layer in the model.
  std::vector<uint64_t> streams(Interval part, uint64_t place) const;
};

}  // namespace farspan
