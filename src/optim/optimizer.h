#pragma once

#include <cstdint>
#include <map>
#include <vector>

#include "optim/update_rule.h"
#include "parallel/zero/sharded_model.h"
#include "parallel/zero/state_part.h"

namespace farspan {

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
  UpdatedTensor tensors_of(size_t slice) const;

  ShardedModel& model_;
  OptimizerSpec spec_;
  // By slice; undefined where there are none.
  Tensors exp_avg_;
  Tensors exp_avg_sq_;
  std::map<const void*, size_t> slice_of_;  // by the master's address; pieces may share a name
};

}  // namespace farspan
