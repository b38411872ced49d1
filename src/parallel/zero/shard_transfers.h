#pragma once

#include <vector>

#include "comm/collectives.h"

// The collectives of a bucket. Each moves all its buffers together, in rounds of a bounded size.
namespace farspan {

// A whole flat tensor, and this rank's shard of it.
struct ShardedBuffer {
  at::Tensor whole;
  at::Tensor shard;
  CodecSpec codec;
};
using ShardedBuffers = std::vector<ShardedBuffer>;

void all_gather_shards(const Group& group, const ShardedBuffers& buffers);
void reduce_scatter_shards(const Group& group, const ShardedBuffers& buffers, AccumulateMode mode);
// Sums the shards of ranks that hold the same one.
void all_reduce_shards(const Group& group, const ShardedBuffers& buffers);

}  // namespace farspan
