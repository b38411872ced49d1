#pragma once

#include <memory>

#include "models/source.h"
#include "parallel/zero/sharded_model.h"

namespace farspan {

// The embedding and the first layers of a model, as an edge runs them, in one process.
class FrontLayers {
 public:
  // Throws InputError if the model cannot be split there.
  FrontLayers(const ModelSource& source, int64_t layers, uint64_t seed,
              const at::TensorOptions& options);

  // From ids of the shape [sample, token] to activations of [sample, token, hidden size], in fp32.
  at::Tensor run(const at::Tensor& ids);

 private:
  Chunk chunk_;
  TensorParallelGroup alone_;
  std::unique_ptr<CausalLm> stage_;
  ShardedModel model_;
};

}  // namespace farspan
