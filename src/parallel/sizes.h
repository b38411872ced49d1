#pragma once

#include <cstdint>

namespace farspan {

// The sizes in which work is done. On a CPU they keep operands in its caches and start a slow link
// early. A GPU needs fewer and larger launches. All ranks of a site use the same ones.
struct WorkSizes {
  int64_t bucket_bytes;  // of fp32 gradients
  bool splits_units;     // whether a unit that is larger than a bucket fills several
  int64_t round_tokens;  // see TensorParallelSpec
  int64_t logit_tokens;
};

constexpr WorkSizes work_sizes(bool on_gpus) {
  return on_gpus ? WorkSizes{25'000'000, false, 2048, 4096} : WorkSizes{8'000'000, true, 256, 256};
}

// The most tokens in a micro-batch that the user has not sized. Larger matmuls are no faster.
constexpr int64_t most_micro_batch_tokens(bool on_gpus) {
  return on_gpus ? 16384 : 2048;
}

}  // namespace farspan
