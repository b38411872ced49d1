#pragma once

#include <memory>

#include "shard/parameter.h"
#include "split/sequence.h"

namespace farspan {

// y = x weight' + bias. Both add their gradients in place, in their buckets.
struct Linear {
  std::unique_ptr<Parameter> weight;  // [outputs, inputs]
  std::unique_ptr<Parameter> bias;    // or null
};

// For weights split by output: from this rank's part of `rows` rows to all rows of its outputs.
// Forward: all-gather, under the product. Backward: reduce-scatter, under the weight's gradient.
at::Tensor column_linear(TensorGroup& group, const Linear& linear, const at::Tensor& shard,
                         int64_t rows);

// For weights split by input: from all rows of this rank's inputs to its part of the rows. Every
// rank holds the whole bias, whose gradient the group must sum.
// Forward: reduce-scatter, under the product. Backward: all-gather, under both products.
at::Tensor row_linear(TensorGroup& group, const Linear& linear, const at::Tensor& input);

// sum += gradient' input, in fp32.
void add_weight_gradient(const at::Tensor& sum, const at::Tensor& gradient,
                         const at::Tensor& input);

}  // namespace farspan
