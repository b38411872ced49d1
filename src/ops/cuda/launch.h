#pragma once

#include <cstdint>
#include <string>

namespace farspan::cuda {

// Queues one of the bodies of ops/cuda/rows.h or ops/storage/scalar_lanes.h on a cudaStream_t of
// the current GPU. Returns CUDA's error message, or null.
template <typename Body>
const char* launch_warps(const Body& body, int64_t warps, void* stream);

// Why this build's kernels cannot run on a GPU, and the remedy; empty if they can.
std::string find_obstacle(int device);

}  // namespace farspan::cuda
