#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

#include "model/config.h"

namespace farspan {

// Where the rows of a micro-batch lie. Their tokens are packed end to end, with no padding.
struct Packing {
  std::vector<int64_t> lengths;  // none is 0
  std::vector<uint64_t> keys;    // of each row's random streams; empty: no dropout
  int64_t tokens = 0;
  at::Tensor cosines;  // [token, 1, head_width / 2]
  at::Tensor sines;

  Packing(const ModelConfig& config, std::vector<int64_t> row_lengths,
          std::vector<uint64_t> row_keys, at::TensorOptions options);
};

// Which attention this is, for its dropout.
struct AttentionPlace {
  int64_t layer = 0;
  int64_t first_head = 0;  // this rank's, among all
};

// Causal attention within each row, with rotary positions and grouped key/value heads.
// The three are [token, head, head_width]; the result is [token, head * head_width].
at::Tensor attend(const at::Tensor& queries, const at::Tensor& keys, const at::Tensor& values,
                  const Packing& packing, double dropout_probability, AttentionPlace place);

}  // namespace farspan
