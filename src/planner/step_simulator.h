#pragma once

#include <vector>

#include "parallel/zero/prefetcher.h"

namespace farspan {

// Simulates one rank's step without a pipeline: units run in turn, and collectives queue on one
// worker.
struct StepSimulator {
  struct Unit {
    int64_t weight_bytes = 0;  // whole, in memory
    double forward = 0;        // seconds, as are the rest
    double backward = 0;
    double gather = 0;
    double reduce_scatter = 0;  // of its gradient, in the shard group
    double all_reduce = 0;      // of its gradient's shard, in the replicate group
  };

  std::vector<Unit> units;  // the embedding, the blocks, and the head unless it is `tied`
  bool tied = false;
  double head_forward = 0;  // the loss takes its gradients in its forward
  int zero = 0;
  int64_t prefetch_bytes = 0;
  int64_t slots = 1;
  bool overlaps_all_reduce = false;  // with the next forward; see Note [Split all-reduce]

  struct Outcome {
    double seconds = 0;
    std::vector<int64_t> gathers;        // by unit
    std::vector<int64_t> extra_gathers;  // by unit, in the first step of a run; may be negative
    int64_t peak_gathered_bytes = 0;
    std::vector<int> previewed;  // the units that run before the last gather has ended
  };
  // It is a step after the first, when the prefetcher has seen the order of the units.
  Outcome run() const;
};

}  // namespace farspan
