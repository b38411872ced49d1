#pragma once

#include "parallel/zero/shard_transfers.h"

// Note [Weight changes]: at ZeRO 1 and 2 every rank keeps a whole copy of the weights, so the owner
// of a shard need only send how far the copy is from its masters. Every rank adds the same decoded
// change, and what the quantization left out goes with the next one. The copy is therefore part of
// a run's state, and checkpoints hold it.
namespace farspan {

// Encodes `master` minus `copy`, adds the decoded change to `copy`, and returns the bytes. The
// error that `codec` counts is the one that then remains in the copy.
at::Tensor take_change(const at::Tensor& master, const at::Tensor& copy, const CodecSpec& codec);

// Gives `whole` the changes of the other ranks' shards. `others` are gathered in the same transfer.
void all_gather_changes(const Group& group, const at::Tensor& change, const CodecSpec& codec,
                        const at::Tensor& whole, ShardedBuffers others);

}  // namespace farspan
