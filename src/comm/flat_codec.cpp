#include "comm/flat_codec.h"

#include <ATen/ATen.h>

#include "ops/kernels.h"
#include "ops/views.h"

namespace farspan {
namespace {

constexpr int64_t kSampledOnGpu = 64 * kBlockValues;

// The squared error and signal of the first blocks. The result stays on the GPU, to avoid a sync.
at::Tensor sample_error_on_gpu(Wire wire, const at::Tensor& values, const at::Tensor& bytes) {
  const at::Tensor first = values.slice(0, 0, kSampledOnGpu);
  const at::Tensor decoded = at::empty_like(first);
  decode_flat(wire, bytes.narrow(0, 0, encoded_bytes(wire, first.numel())), decoded, false);
  return at::stack({decoded.sub_(first), first}).to(at::kDouble).square_().sum(1);
}

}  // namespace

void encode_flat(Wire wire, const at::Tensor& values, const at::Tensor& bytes, WireStats* stats) {
  Kernels::on(values.device()).encode(wire, values.view(-1), bytes);
  if (stats == nullptr) return;
  if (values.is_cpu()) {
    stats->add(sample_error(wire, floats_of(values), start_of(bytes)));
  } else if (stats->wants_sample()) {
    stats->add(sample_error_on_gpu(wire, values.view(-1), bytes));
  }
}

void decode_flat(Wire wire, const at::Tensor& bytes, const at::Tensor& values, bool add) {
  Kernels::on(bytes.device()).decode(wire, bytes, values.view(-1), add);
}

}  // namespace farspan
