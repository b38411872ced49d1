#pragma once

#include <algorithm>
#include <vector>

#include "train/job.h"

namespace farspan {

// Hosts with the same number of ranks each.
struct Machines {
  struct Rank {
    double memory_bytes;
    double flops;
  };

  int ranks = 1;
  int ranks_per_host = 1;
  double memory_bytes = 0;   // of a rank
  double flops = 1e11;       // per second, of one rank in large matmuls
  double link = 1e9;         // bytes per second in each direction, shared by a host's ranks
  double latency = 0;        // one way, in seconds
  double inside_host = 1e9;  // bytes per second for each rank
  bool gpus = false;
  std::vector<Rank> unequal;  // by rank; if there are any, they stand in for the two fields above

  Rank of(int rank) const { return unequal.empty() ? Rank{memory_bytes, flops} : unequal[rank]; }
};

// The predicted costs of a step, for samples of full length. Memory is that of the rank that is
// fullest, and each other figure is that of the rank where it is largest.
struct CostEstimate {
  double weight_bytes = 0;
  double gradient_bytes = 0;
  double optimizer_bytes = 0;
  double activation_bytes = 0;
  double accumulator_bytes = 0;  // the fp32 sums that last a step; see Note [Compact gradients]
  double transient_bytes = 0;    // gathered and decoded weights, whole gradients and messages
  double sent_bytes = 0;         // in a step
  double most_sent_bytes = 0;    // in any step, the first included
  double seconds = 0;            // of a step at one site
  double room_bytes = 0;         // the memory that the fullest rank has

  double state_bytes() const { return weight_bytes + gradient_bytes + optimizer_bytes; }
  double peak_bytes() const {
    return state_bytes() + accumulator_bytes + activation_bytes + transient_bytes;
  }
  double fullness() const { return peak_bytes() / std::max(1.0, room_bytes); }
};

// It needs no data and no weights, and only `seconds` needs the machines.
CostEstimate estimate_cost(const Job& job, const Machines& machines = {});

}  // namespace farspan
