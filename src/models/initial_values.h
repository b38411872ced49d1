#pragma once

#include "models/source.h"
#include "models/stored_tensor.h"

namespace farspan {

// Reads the initial values of a weight or of a LoRA factor, into flat fp32 tensors on the CPU.
RegionReader initial_values(const ModelSource& source, const std::string& name, const Shape& shape,
                            uint64_t seed);

}  // namespace farspan
