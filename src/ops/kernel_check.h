#pragma once

#include <string>
#include <vector>

#include "ops/kernels.h"

// Compares kernels with their plain twins on the CPU, on a few kilobytes of awkward sizes.
namespace farspan {

// Each returns the names of those that differ, for tensors on `device`. The first two must give the
// same bits.
std::vector<std::string> wrong_codecs(const Kernels& kernels, c10::Device device);
std::vector<std::string> wrong_storage_kernels(const Kernels& kernels, c10::Device device);
std::vector<std::string> wrong_fused_kernels(const Kernels& kernels, c10::Device device);

// Throws Error, with the remedy, if any of the device's own kernels is wrong.
void check_kernels(c10::Device device);

}  // namespace farspan
