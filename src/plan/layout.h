#pragma once

#include <cstdint>
#include <vector>

#include "plan/piece.h"

namespace farspan {

// How a job's ranks divide the work. The ranks of a tensor-parallel group are neighbours, since
// they talk the most; then come the replicas that shard together.
struct Layout {
  int ranks = 1;
  int tp = 1;
  int zero = 0;
  int shard_ranks = 0;         // 0: all replicas
  std::vector<double> shares;  // of each batch, by replica; empty: equal

  // Throws InputError unless the numbers fit together.
  void check() const;

  int replicas() const { return ranks / tp; }
  int replica_of(int rank) const { return rank / tp; }
  // Into how many shards the optimizer's state is cut.
  int shards() const;

  // The ranks, `rank` among them, that
  std::vector<int> tensor_ranks(int rank) const;   // split its layers,
  std::vector<int> replica_ranks(int rank) const;  // hold its part of the model,
  std::vector<int> shard_group(int rank) const;    // hold the shards of one copy of that part,
  std::vector<int> copy_ranks(int rank) const;     // hold the same shard.

  // Which rows of a batch one replica runs in each of its slots. Every replica gets the same number
  // of slots, some perhaps empty, none longer than `micro_batch`.
  std::vector<Interval> slots(int64_t rows, int64_t micro_batch, int replica) const;
};

}  // namespace farspan
