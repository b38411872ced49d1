#include "comm/flat_codec.h"

#include <ATen/ATen.h>

#include "comm/gpu_codec.h"

namespace farspan {
namespace {

constexpr int64_t kSampledOnGpu = 64 * kBlockValues;

std::span<float> floats_of(const at::Tensor& values) {
  return {values.data_ptr<float>(), static_cast<size_t>(values.numel())};
}

std::byte* start_of(const at::Tensor& bytes) {
  return static_cast<std::byte*>(bytes.data_ptr());
}

// The squared error and signal of the first blocks. The result stays on the GPU, to avoid a sync.
at::Tensor sample_error_on_gpu(Wire wire, const at::Tensor& values, const at::Tensor& bytes) {
  const at::Tensor first = values.slice(0, 0, kSampledOnGpu);
  const at::Tensor decoded = at::empty_like(first);
  gpu::decode(wire, bytes.narrow(0, 0, encoded_bytes(wire, first.numel())), decoded, false);
  return at::stack({decoded.sub_(first), first}).to(at::kDouble).square_().sum(1);
}

}  // namespace

void encode_flat(Wire wire, const at::Tensor& values, const at::Tensor& bytes, WireStats* stats) {
  if (values.is_cpu()) {
    encode(wire, floats_of(values), start_of(bytes));
    if (stats != nullptr) stats->add(sample_error(wire, floats_of(values), start_of(bytes)));
  } else {
    gpu::encode(wire, values.view(-1), bytes);
    if (stats != nullptr) stats->add(sample_error_on_gpu(wire, values.view(-1), bytes));
  }
}

void decode_flat(Wire wire, const at::Tensor& bytes, const at::Tensor& values, bool add) {
  if (!bytes.is_cpu()) return gpu::decode(wire, bytes, values.view(-1), add);
  (add ? decode_add : decode)(wire, start_of(bytes), floats_of(values));
}

}  // namespace farspan
