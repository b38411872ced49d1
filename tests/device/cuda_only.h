#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace farspan::test_gpu {

// Runs an operator that PyTorch has only for CUDA, on a stack of CPU tensors, and with CUDA's
// conditions. Returns false for any other operator.
bool run_cuda_only(const c10::OperatorHandle& op, torch::jit::Stack& stack);

}  // namespace farspan::test_gpu
