#pragma once

#include <cstdint>
#include <map>
#include <vector>

#include "optim/update_rule.h"
#include "parallel/zero/sharded_model.h"
#include "parallel/zero/state_part.h"

namespace farspan {

// AdamW or SGD on the master weights of this rank's shard.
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
  CompactTensor compact_tensors_of(size_t slice) const;

  ShardedModel& model_;
  OptimizerSpec spec_;
  // By slice; undefined where there are none.
  std::vector<StoredValues> exp_avg_;
  std::vector<StoredValues> exp_avg_sq_;
  std::map<const void*, size_t> slice_of_;  // by the master's address; pieces may share a name
};

}  // namespace farspan
