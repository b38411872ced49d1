#pragma once

#include "ops/stored_values.h"
#include "parallel/piece.h"

namespace farspan {

// One rank's part of one tensor that a run needs in order to resume: a weight, or optimizer state.
struct StatePart {
  Piece piece;
  StateRole role;
  StoredValues values;
};

}  // namespace farspan
