#include "parallel/zero/slice.h"

#include <ATen/ops/stack.h>

#include "ops/tensors.h"
#include "runtime/device.h"

namespace farspan {

std::vector<bool> were_used(const std::vector<Slice>& slices) {
  if (slices.empty()) return {};
  Tensors counts;
  for (const Slice& slice : slices) counts.push_back(slice.uses);
  const at::Tensor is_used = download(at::stack(counts)).gt(0);
  const bool* first = is_used.const_data_ptr<bool>();
  return std::vector<bool>(first, first + is_used.numel());
}

}  // namespace farspan
