#include "split/dropout.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/empty.h>

#include "base/error.h"
#include "base/hash.h"

namespace farspan {

at::Tensor dropout(const at::Tensor& values, double probability, std::span<const uint64_t> keys) {
  if (probability == 0) return values;
  const int64_t width = values.size(-1);
  if (std::ssize(keys) * width != values.numel()) {
    throw Error("dropout got {} keys for {} runs of values", keys.size(), values.numel() / width);
  }
  const at::Tensor kept = at::empty(values.sizes(), at::kBool);
  bool* next = kept.data_ptr<bool>();
  const auto threshold = static_cast<uint64_t>(probability * 0x1p32);
  for (const uint64_t key : keys) {
    for (int64_t i = 0; i < width; ++i) *next++ = mix(key, i) >> 32 >= threshold;
  }
  return values * kept.to(values.device()) * (1 / (1 - probability));
}

}  // namespace farspan
