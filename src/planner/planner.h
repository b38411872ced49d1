#pragma once

#include <optional>
#include <vector>

#include "planner/cost_model.h"

namespace farspan {

struct Candidate {
  Layout layout;
  int64_t micro_batch = 1;
  bool recompute = false;
  CostEstimate cost;
  std::vector<int64_t> stage_layers;  // empty if they are divided as usual
};

// The layouts of `job` that fit in the machines' memory, fastest first. Each has its best
// micro-batch size, unless `micro_batch` fixes one, and recomputes only where that helps. On
// unequal machines, shares and layers follow their speeds, as far as their memory allows.
std::vector<Candidate> plan_layouts(const Job& job, const Machines& machines,
                                    std::optional<int64_t> micro_batch = {});

// Likewise, the ways to split the model between two ranks, of which the first is an edge and the
// second its cloud. Their `stage_layers` are the edge's first layers, the cloud's and the edge's
// last.
std::vector<Candidate> plan_splits(const Job& job, const Machines& machines,
                                   std::optional<int64_t> micro_batch = {});

}  // namespace farspan
