#pragma once

#include "train/job.h"

namespace farspan {

// What one unit, or several, cost a rank of a job.
struct UnitSize {
  static UnitSize of(const Unit& unit, const Job& job);
  UnitSize& operator+=(const UnitSize& other);

  double matrix_values = 0;
  double trainable_values = 0;
  double quantized_values = 0;
  double gathered_bytes = 0;  // of the whole weights, before any decoding

  // These three persist.
  double weight_bytes = 0;
  double gradient_bytes = 0;
  double optimizer_bytes = 0;

  // These two are of one transfer of all the values.
  double weight_wire_bytes = 0;
  double gradient_wire_bytes = 0;
};

// That of the job's buckets of this kind.
StoragePolicy policy_of(const Job& job, const BucketKind& kind = {});

}  // namespace farspan
