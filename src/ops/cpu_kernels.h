#pragma once

#include "ops/kernels.h"

namespace farspan {

// Those of ops/cpu/, ops/codec/ and ops/storage/.
const Kernels& cpu_kernels();

}  // namespace farspan
