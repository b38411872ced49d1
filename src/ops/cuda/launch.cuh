#pragma once

#include "ops/codec/cuda/grid.cuh"
#include "ops/cuda/launch.h"

namespace farspan::cuda {

template <typename Body>
__global__ void warp_kernel(Body body, int64_t warps) {
  Warp warp = this_warp();
  if (index_of_warp() < warps) body(warp, index_of_warp());
}

template <typename Body>
const char* launch_warps(const Body& body, int64_t warps, void* stream) {
  warp_kernel<<<grid_for(warps), kThreads, 0, static_cast<cudaStream_t>(stream)>>>(body, warps);
  return last_error();
}

}  // namespace farspan::cuda
