#include "ops/cuda/cuda_kernels.h"

namespace farspan {

const Kernels& cuda_kernels(c10::Device /*device*/) {
  static const Kernels kTwins(
      "it was built without the CUDA toolkit; install it again with nvcc on the PATH");
  return kTwins;
}

}  // namespace farspan
