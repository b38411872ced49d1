#pragma once

#include <cstdint>
#include <vector>

#include "parallel/piece.h"

namespace farspan {

// The device mesh of one site: its ranks as [pipeline stage, data-parallel replica, tensor-parallel
// rank], so that the ranks that communicate most are adjacent. ZeRO shards over `shard_ranks`
// consecutive replicas. If that is fewer than all, the layout is HSDP (hybrid sharded data
// parallel): state is sharded within each shard group, and replicated across the groups.
struct Layout {
  int ranks = 1;
  int tp = 1;
  int zero = 0;
  int shard_ranks = 0;         // size of a shard group; 0 means all replicas
  std::vector<double> shares;  // each replica's relative share of a batch; empty means equal
  int pp = 1;
  std::vector<double> stage_speeds;  // relative, by pipeline stage; empty means equal

  // Throws InputError unless the numbers fit together.
  void check() const;

  // This layout with the shares and the stage speeds that follow from each rank's speed. Speeds
  // that differ by less than measurements do count as equal.
  Layout by_speed(const std::vector<double>& rank_speeds) const;

  int stage_ranks() const { return ranks / pp; }
  int stage_of(int rank) const { return rank / stage_ranks(); }
  int replicas() const { return stage_ranks() / tp; }
  int replica_of(int rank) const { return rank % stage_ranks() / tp; }
  // The number of shards that the optimizer state is split into.
  int shards() const;

  // The process groups that contain `rank`, as lists of ranks.
  std::vector<int> tp_group(int rank) const;         // split the same layers (tensor parallelism)
  std::vector<int> dp_group(int rank) const;         // hold the same part of the model
  std::vector<int> shard_group(int rank) const;      // HSDP: together hold one copy of that part
  std::vector<int> replicate_group(int rank) const;  // HSDP: hold the same shard

  // The samples of a batch that each replica runs.
  std::vector<Interval> portions(int64_t samples) const;
  // The samples of a batch that one replica runs in each gradient accumulation step ("slot"). Every
  // replica gets the same number of slots. A slot has at most `micro_batch` samples, or none.
  std::vector<Interval> slots(int64_t samples, int64_t micro_batch, int replica) const;

  // In a pipeline, the replica that runs each micro-batch: a round-robin weighted by `shares`.
  std::vector<int> owners(int64_t micro_batches) const;
};

}  // namespace farspan
