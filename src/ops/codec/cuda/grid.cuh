#pragma once

#include <cuda_runtime.h>

#include "ops/codec/warp.h"

// What every CUDA kernel shares: each warp has one item of work.
namespace farspan::cuda {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * warp::kLanes;

struct Warp {
  int lane;
  __device__ uint32_t shuffle_xor(uint32_t bits, int distance) const {
    return __shfl_xor_sync(0xffffffff, bits, distance);
  }
};

__device__ inline Warp this_warp() {
  return {static_cast<int>(threadIdx.x % warp::kLanes)};
}

__device__ inline int64_t index_of_warp() {
  return int64_t{blockIdx.x} * kWarps + threadIdx.x / warp::kLanes;
}

inline unsigned grid_for(int64_t warps) {
  return static_cast<unsigned>((warps + kWarps - 1) / kWarps);
}

inline const char* last_error() {
  const cudaError_t error = cudaGetLastError();
  return error == cudaSuccess ? nullptr : cudaGetErrorString(error);
}

}  // namespace farspan::cuda
