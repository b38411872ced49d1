#pragma once

#include <cstdint>

#include "ops/storage/arrays.h"

// The storage kernels on the CPU. Each takes the blocks in [first, end) of its task. Every
// processor and GPU gives the same bits, NaN payloads aside.
namespace farspan::storage {

void run(const Decoding& task, int64_t first, int64_t end);
void run(const Encoding& task, int64_t first, int64_t end);
void run(const Update& task, int64_t first, int64_t end);

// Their twins, which use no SIMD.
namespace plain {
void run(const Decoding& task, int64_t first, int64_t end);
void run(const Encoding& task, int64_t first, int64_t end);
void run(const Update& task, int64_t first, int64_t end);
}  // namespace plain

// Encodes finite weights in kInt8 or kNf4. For kNf4, each group gets the scale that gives it the
// least squared error, of several that are near its absmax.
void quantize(const Encoding& task, int64_t first, int64_t end);

}  // namespace farspan::storage
