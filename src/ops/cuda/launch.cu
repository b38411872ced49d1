#include <cuda_runtime.h>

#include "ops/cuda/launch.cuh"
#include "ops/cuda/rows.h"

namespace farspan::cuda {
namespace {

using kernel::Bf16;

std::string show_version(int version) {
  return std::to_string(version / 1000) + "." + std::to_string(version % 1000 / 10);
}

}  // namespace

template const char* launch_warps(const warp::Rope<float>&, int64_t, void*);
template const char* launch_warps(const warp::Rope<Bf16>&, int64_t, void*);
template const char* launch_warps(const warp::Swiglu<float>&, int64_t, void*);
template const char* launch_warps(const warp::Swiglu<Bf16>&, int64_t, void*);
template const char* launch_warps(const warp::SwigluBackward<float>&, int64_t, void*);
template const char* launch_warps(const warp::SwigluBackward<Bf16>&, int64_t, void*);
template const char* launch_warps(const warp::SoftmaxSums<float>&, int64_t, void*);
template const char* launch_warps(const warp::SoftmaxSums<Bf16>&, int64_t, void*);
template const char* launch_warps(const warp::LogitGradients<float>&, int64_t, void*);
template const char* launch_warps(const warp::LogitGradients<Bf16>&, int64_t, void*);

std::string find_obstacle(int device) {
  int current = 0;
  cudaFuncAttributes attributes{};
  cudaError_t error = cudaGetDevice(&current);
  if (error == cudaSuccess) error = cudaSetDevice(device);
  if (error == cudaSuccess) {
    // This loads the kernel, as its first launch would.
    error = cudaFuncGetAttributes(&attributes, warp_kernel<warp::Swiglu<float>>);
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
