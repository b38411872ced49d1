#pragma once

#include <cstdint>

#include "comm/wires.h"
#include "ops/storage/format.h"
#include "parallel/sizes.h"

namespace farspan {

// What is stored in fewer bits. Both are lossy.
struct StorageSpec {
  bool compact_state = false;  // the masters, gradients and optimizer state of matrices
  StorageFormat quantization = StorageFormat::kPlain;  // of frozen weights that are quantizable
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
  at::ScalarType dtype = at::kFloat;  // of compute; gradients are always summed in fp32
  StorageSpec storage;
  int64_t bucket_bytes = work_sizes(false).bucket_bytes;
  bool splits_units = true;  // see WorkSizes
  int64_t prefetch_bytes = 16'000'000;
  OrderCheck order_check = OrderCheck::kEveryCollective;
  Cadence cadence = Cadence::kPerMicroBatch;
  bool splits_all_reduce = false;  // see Note [Split all-reduce]
  bool posts_ahead = false;        // a transfer is posted before the last one has ended
};

}  // namespace farspan
