#pragma once

#include <optional>
#include <vector>

#include "parallel/piece.h"

namespace farspan {

// How the layers that one site runs are divided among its pipeline stages.
struct LayerPlan {
  Interval layers;       // to divide
  double head_cost = 0;  // of the head and the loss, in layers
  int stages = 1;        // of this site
  std::vector<int64_t>
      counts;            // the layers in each chunk, from --stage-layers; empty: balance them
  bool has_ends = true;  // the site's first stage has the embedding and the head
  // The model's last layers, where other stages lie between `layers` and them.
  std::optional<Interval> tail;
  std::vector<double> speeds;  // relative, by stage; empty means equal

  // The layers of each chunk: one chunk for each stage, and then the last chunk of the U, if the
  // site has it. Throws InputError if the numbers do not fit.
  std::vector<Interval> chunks() const;
};

}  // namespace farspan
