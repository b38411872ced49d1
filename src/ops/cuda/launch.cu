#include <cuda_runtime.h>

#include "ops/codec/cuda/grid.cuh"
#include "ops/cuda/launch.h"
#include "ops/cuda/rows.h"

namespace farspan::cuda {
namespace {

using kernel::Bf16;

template <typename Body>
__global__ void row_kernel(Body body, int64_t rows) {
  Warp warp = this_warp();
  if (index_of_warp() < rows) body(warp, index_of_warp());
}

std::string show_version(int version) {
  return std::to_string(version / 1000) + "." + std::to_string(version % 1000 / 10);
}

}  // namespace

template <typename Body>
const char* launch_rows(const Body& body, int64_t rows, void* stream) {
  row_kernel<<<grid_for(rows), kThreads, 0, static_cast<cudaStream_t>(stream)>>>(body, rows);
  return last_error();
}

template const char* launch_rows(const warp::Rope<float>&, int64_t, void*);
template const char* launch_rows(const warp::Rope<Bf16>&, int64_t, void*);
template const char* launch_rows(const warp::Swiglu<float>&, int64_t, void*);
template const char* launch_rows(const warp::Swiglu<Bf16>&, int64_t, void*);
template const char* launch_rows(const warp::SwigluBackward<float>&, int64_t, void*);
template const char* launch_rows(const warp::SwigluBackward<Bf16>&, int64_t, void*);
template const char* launch_rows(const warp::SoftmaxSums<float>&, int64_t, void*);
template const char* launch_rows(const warp::SoftmaxSums<Bf16>&, int64_t, void*);
template const char* launch_rows(const warp::LogitGradients<float>&, int64_t, void*);
template const char* launch_rows(const warp::LogitGradients<Bf16>&, int64_t, void*);

std::string find_obstacle(int device) {
  int current = 0;
  cudaFuncAttributes attributes{};
  cudaError_t error = cudaGetDevice(&current);
  if (error == cudaSuccess) error = cudaSetDevice(device);
  if (error == cudaSuccess) {
    // This loads the kernel, as its first launch would.
    error = cudaFuncGetAttributes(&attributes, row_kernel<warp::Swiglu<float>>);
    cudaSetDevice(current);
  }
  if (error == cudaSuccess) return "";
  cudaGetLastError();

  const std::string toolkit = "its kernels were built with CUDA " + show_version(CUDART_VERSION);
  int driver = 0;
  cudaDriverGetVersion(&driver);
  if (driver == 0) return toolkit + ", and no NVIDIA driver is loaded; install one";
  if (error == cudaErrorInsufficientDriver || error == cudaErrorUnsupportedPtxVersion) {
    return toolkit + ", and the driver supports only " + show_version(driver) +
           "; update the driver, or install Farspan again with an nvcc that is no newer";
  }
  return toolkit + " and do not load (" + cudaGetErrorString(error) +
         "); install Farspan again with CUDAARCHS=native set, on a machine with this GPU";
}

}  // namespace farspan::cuda
