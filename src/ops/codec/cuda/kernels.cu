#include "ops/codec/cuda/grid.cuh"
#include "ops/codec/cuda/kernels.h"

namespace farspan::cuda {
namespace {

template <Wire Kind>
__global__ void encode_kernel(const float* __restrict__ values, int64_t count,
                              uint8_t* __restrict__ bytes) {
  Warp lanes = this_warp();
  if (index_of_warp() * kBlockValues < count)
    warp::encode_block<Kind>(lanes, index_of_warp(), values, count, bytes);
}

template <Wire Kind>
__global__ void decode_kernel(const uint8_t* __restrict__ bytes, float* __restrict__ values,
                              int64_t count, bool add) {
  Warp lanes = this_warp();
  if (index_of_warp() * kBlockValues < count)
    warp::decode_block<Kind>(lanes, index_of_warp(), bytes, values, count, add);
}

unsigned grid_for_values(int64_t count) {
  return grid_for((count + kBlockValues - 1) / kBlockValues);
}

}  // namespace

const char* encode(Wire wire, const float* values, int64_t count, uint8_t* bytes, void* stream) {
  if (count == 0) return nullptr;
  warp::with_wire(wire, [&](auto kind) {
    encode_kernel<decltype(kind)::value>
        <<<grid_for_values(count), kThreads, 0, static_cast<cudaStream_t>(stream)>>>(values, count,
                                                                                     bytes);
  });
  return last_error();
}

const char* decode(Wire wire, const uint8_t* bytes, float* values, int64_t count, bool add,
                   void* stream) {
  if (count == 0) return nullptr;
  warp::with_wire(wire, [&](auto kind) {
    decode_kernel<decltype(kind)::value>
        <<<grid_for_values(count), kThreads, 0, static_cast<cudaStream_t>(stream)>>>(bytes, values,
                                                                                     count, add);
  });
  return last_error();
}

}  // namespace farspan::cuda
