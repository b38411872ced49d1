#pragma once

#include <vector>

#include "parallel/mesh/mesh.h"
#include "parallel/zero/slice.h"

namespace farspan {

// Sums the gradients of pieces that several tensor-parallel ranks hold, such as the norms' weights.
void all_reduce_tp_replicated(const Mesh& mesh, const std::vector<Slice>& slices);

}  // namespace farspan
