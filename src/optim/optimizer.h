#pragma once

#include <cstdint>
#include <map>
#include <vector>

#include "parallel/zero/sharded_model.h"
#include "parallel/zero/state_part.h"

namespace farspan {

struct OptimizerSpec {
  enum class Kind : uint8_t { kAdamW, kSgd };
  Kind kind = Kind::kAdamW;
  double weight_decay = 0;  // skips tensors of fewer than two dimensions
  double beta1 = 0.9;
  double beta2 = 0.999;
  double epsilon = 1e-8;
};

struct OptimizerStep {
  double learning_rate = 0;
  double grad_scale = 1;  // multiplies each gradient, which is how it is clipped
  int64_t update = 1;     // counts from 1
};

// AdamW or SGD on the fp32 master weights of this rank's shard.
class Optimizer {
 public:
  Optimizer(ShardedModel& model, const OptimizerSpec& spec);

  // A parameter that no rank used is not touched.
  void step(const OptimizerStep& step);
  // Sets the slice's copy to what step() will make of its master, bit for bit.
  void preview(const OptimizerStep& step, const Slice& slice) const;

  // The trainable master weights and their optimizer state.
  std::vector<StatePart> state() const;
  int64_t state_bytes() const;

 private:
  ShardedModel& model_;
  OptimizerSpec spec_;
  // By slice; undefined where there are none.
  Tensors exp_avg_;
  Tensors exp_avg_sq_;
  std::map<const void*, size_t> slice_of_;  // by the master's address; pieces may share a name
};

}  // namespace farspan
