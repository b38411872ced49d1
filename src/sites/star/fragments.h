#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "ops/codec/wire.h"
#include "parallel/piece.h"

// In a *star*, each site has its own data and a whole copy of the model, and dials one coordinator.
// In each *round*, every site sends an *update*: the gradient of one step, or with --sync-every,
// what several local steps have changed in its weights. The coordinator answers with the weighted
// *sum* of the updates, and then with a *verdict* that makes the round count.
namespace farspan::star {

struct TensorFacts {
  std::string name;
  Shape shape;
};

// The trained values that travel in one message.
struct Fragment {
  // A flat range of a tensor, which starts a quantization block of the fragment.
  struct Part {
    size_t tensor;
    Region region;
    int64_t offset;
  };

  std::vector<Part> parts;
  int64_t values = 0;  // with the zeros that pad the parts
  bool has_matrices = false;

  // Vectors are few, and travel exactly.
  Wire wire(Wire chosen) const { return has_matrices ? chosen : Wire::kExact; }
};

// Cuts the trained tensors into fragments, in a way that depends on no site's layout or engine.
// Matrices come first, in the order of `tensors`. That is the order in which backward finishes
// them, so that both directions of the link are busy during backward.
struct FragmentPlan {
  explicit FragmentPlan(std::vector<TensorFacts> trained);

  std::vector<int64_t> encoded_sizes(Wire wire) const;  // by fragment

  std::vector<TensorFacts> tensors;
  std::vector<Fragment> fragments;
};

}  // namespace farspan::star
