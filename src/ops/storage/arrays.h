#pragma once

#include <cstdint>

#include "ops/formulas/adamw_step.h"
#include "ops/storage/format.h"

// The arguments of the storage kernels. CUDA code includes this header, so it must stay valid
// C++17.
namespace farspan::storage {

// Values in a storage format, which are fp32 if that is plain. `data` is aligned to its values, or
// to 4 bytes if it has blocks.
struct Array {
  StorageFormat format = StorageFormat::kPlain;
  void* data = nullptr;
  int8_t* corrections = nullptr;  // of kCorrectedBf16
};

// Decodes values into fp32, or into bf16.
struct Decoding {
  Array from;
  void* to;
  bool to_bf16;
  int64_t count;
};

// Rounds fp32 values to the nearest of kCorrectedBf16, kSquareRoot8 or kFourthRoot8. Values that
// were decoded from the same blocks come through unchanged.
struct Encoding {
  const float* from;
  Array to;
  int64_t count;
};

// Clipping and AdamW or SGD, in one pass over compact state.
//
// Note [Stochastic rounding]: a step moves a weight by less than its last bit when the learning
// rate is low, and a second moment by far less than one code. Rounding to the nearest would lose
// such changes every time, so results are rounded up with the probability that keeps their mean,
// down to 1/512 of the last bit of a weight, and 1/4096 of a second moment's code.
// The draw is a hash of `key` plus the value's index, so replicas and resumed runs draw alike.
struct Update {
  kernel::AdamWStep step;
  uint32_t key;
  Array master;         // plain, or kCorrectedBf16
  void* gradient;       // in kFp8
  void* first_moment;   // in kSquareRoot8; null for SGD
  void* second_moment;  // in kFourthRoot8
  int64_t count;
};

}  // namespace farspan::storage
