#pragma once

#include <c10/core/Device.h>

#include "base/console.h"
#include "frontends/cli/options.h"
#include "parallel/mesh/mesh.h"

namespace farspan {

// This rank's FLOPs per second in the three matmuls of a linear layer's forward and backward. Ranks
// that share a machine should measure at the same time, as they will train.
double measure_flops(c10::Device device, at::ScalarType dtype);

// Collective. For --shares auto, fills in the ranks' speeds, and prints them.
Options with_measured_speeds(Options options, const Mesh& mesh, Console& console);

}  // namespace farspan
