#pragma once

#include <cstdint>

#include "comm/wires.h"
#include "parallel/sizes.h"

namespace farspan {

// What each rank keeps only a shard of. This is all that a ZeRO level means.
struct ShardingPolicy {
  bool optimizer = false;  // the fp32 master weights and the optimizer state; from ZeRO-1
  bool gradients = false;  // whole gradients are freed once they are reduced; from ZeRO-2
  bool weights = false;    // whole weights exist only while their unit runs; ZeRO-3, or FSDP

  static ShardingPolicy of(int zero, int shards) {
    return shards == 1 ? ShardingPolicy{} : ShardingPolicy{zero >= 1, zero >= 2, zero >= 3};
  }

  // See Note [Weight changes].
  bool sends_changes(Wire weight_wire) const {
    return optimizer && !weights && weight_wire == Wire::kInt4;
  }

  // Whether fp32 master weights need memory of their own, or can be a view of the compute weights.
  bool separates_masters(at::ScalarType compute_dtype, Wire weight_wire) const {
    return weights || compute_dtype != at::kFloat || (optimizer && weight_wire != Wire::kExact);
  }
};

// When replicas compare their CollectiveLogs, to find out that they ran different units.
enum class OrderCheck : uint8_t {
  kEveryCollective,  // for any model; each check costs a round trip
  kOncePerStep,      // for a caller that runs the same units on every rank by construction
};

// How often sharded weights are gathered, and sharded gradients reduced.
enum class Cadence : uint8_t {
  kPerMicroBatch,
  kPerStep,  // lets replicas run different numbers of micro-batches, as in a pipeline
};

struct ZeroSpec {
  int zero = 0;
  CodecSpec gradients;
  CodecSpec weights;
  at::ScalarType dtype = at::kFloat;  // of compute; master weights and gradient sums are fp32
  int64_t bucket_bytes = work_sizes(false).bucket_bytes;
  bool splits_units = true;  // see WorkSizes
  int64_t prefetch_bytes = 16'000'000;
  OrderCheck order_check = OrderCheck::kEveryCollective;
  Cadence cadence = Cadence::kPerMicroBatch;
  bool splits_all_reduce = false;  // see Note [Split all-reduce]
  bool posts_ahead = false;        // a transfer is posted before the last one has ended
};

}  // namespace farspan
