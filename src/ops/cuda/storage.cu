// These are apart from launch.cu, because they are compiled without fused multiply-adds.
#include "ops/cuda/launch.cuh"
#include "ops/storage/scalar_lanes.h"

namespace farspan::cuda {

using storage::one_by_one::BlockBody;

template const char* launch_warps(const BlockBody<storage::Decoding>&, int64_t, void*);
template const char* launch_warps(const BlockBody<storage::Update>&, int64_t, void*);

}  // namespace farspan::cuda
