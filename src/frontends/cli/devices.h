#pragma once

#include <c10/core/Device.h>

#include "frontends/cli/options.h"

namespace farspan {

// Turns --device auto into cpu or cuda. Throws InputError if cuda is asked for and there is no
// GPU.
void resolve_device(Options& options);

// The device of a host's `local_rank`-th rank. A GPU is made current, and its kernels are checked.
c10::Device open_device(const Options& options, int local_rank);

// Keeps SDPA from choosing cuDNN, which builds a plan for each new shape.
void expect_many_attention_shapes();

}  // namespace farspan
