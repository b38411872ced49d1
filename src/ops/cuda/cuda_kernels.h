#pragma once

#include "ops/kernels.h"

namespace farspan {

// The CUDA kernels, or their twins if those cannot run on this GPU. CMake builds present.cpp if it
// finds the CUDA toolkit, and otherwise absent.cpp.
const Kernels& cuda_kernels(c10::Device device);

}  // namespace farspan
