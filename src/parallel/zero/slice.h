#pragma once

#include <vector>

#include "ops/stored_values.h"
#include "parallel/piece.h"

namespace farspan {

// The values of one piece that are in this rank's shard. All are flat.
struct Slice {
  Piece piece;  // with its range cut down to those values
  // The master weights, which are fp32 if they are plain; or frozen weights as they are stored.
  StoredValues master;
  StoredValues gradient;  // summed over the job; undefined if the parameter is frozen
  StateFormats formats;   // in which an optimizer takes the gradient, and keeps its state
  at::Tensor uses;        // a scalar: positive if any rank gave the parameter a gradient this step
  Interval counted{};     // the part of `gradient` that this replica counts in the norm
  at::Tensor copy;        // what all ranks compute with; defined under Note [Weight changes]
  at::Tensor cast;        // if defined, it is the master in the compute dtype, on this rank alone

  // An empty tensor is in every shard, so that checkpoints know of it.
  bool is_here() const { return piece.region.count() > 0 || numel(piece.region.shape) == 0; }
  // On a GPU this waits for the device; see were_used().
  bool has_gradient() const { return gradient.defined() && uses.item<float>() > 0; }
};

// Slice::has_gradient() of each, with one wait for a GPU.
std::vector<bool> were_used(const std::vector<Slice>& slices);

}  // namespace farspan
