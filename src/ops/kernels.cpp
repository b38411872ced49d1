#include "ops/kernels.h"

#include <ATen/ATen.h>

#include <map>

#include "base/error.h"
#include "ops/codec/scalar.h"
#include "ops/cpu_kernels.h"
#include "ops/cuda/cuda_kernels.h"
#include "ops/tensors.h"

namespace farspan {
namespace {

std::map<c10::DeviceType, const Kernels*>& installed_kernels() {
  static std::map<c10::DeviceType, const Kernels*> kernels;
  return kernels;
}

[[noreturn]] void refuse_storage(const std::string& reason) {
  throw InputError("on this GPU, Farspan can use neither --state 8bit nor --quantize, since {}",
                   reason);
}

at::Tensor softmax_weights(const at::Tensor& logits, const at::Tensor& largest) {
  return (logits - largest.unsqueeze(1)).exp_();
}

}  // namespace

const Kernels& Kernels::on(c10::Device device) {
  if (device.is_cpu()) return cpu_kernels();
  if (device.is_cuda()) return cuda_kernels(device);
  static const Kernels kPlain("it has kernels only for CPUs and NVIDIA GPUs");
  const auto found = installed_kernels().find(device.type());
  return found != installed_kernels().end() ? *found->second : kPlain;
}

void Kernels::install(c10::DeviceType type, const Kernels& kernels) {
  installed_kernels()[type] = &kernels;
}

void Kernels::check_wire(Wire wire) const {
  if (why_plain_.empty() || wire == Wire::kExact || wire == Wire::kBf16) return;
  throw InputError("on this GPU, Farspan can send only exact or bf16 wires, and not {}, since {}",
                   wire_name(wire), why_plain_);
}

void Kernels::check_storage() const {
  if (!why_plain_.empty()) refuse_storage(why_plain_);
}

void Kernels::decode_stored(const StoredValues& /*stored*/, const at::Tensor& /*values*/) const {
  refuse_storage(why_plain_);
}

void Kernels::update_compact(const CompactUpdate& /*update*/) const {
  refuse_storage(why_plain_);
}

void Kernels::encode(Wire wire, const at::Tensor& values, const at::Tensor& bytes) const {
  check_wire(wire);
  const float largest = scalar::from_bits(scalar::Bf16::kLargest);
  bytes.view(at::kBFloat16)
      .copy_(at::where(values.isinf(), values, values.clamp(-largest, largest)));
}

void Kernels::decode(Wire wire, const at::Tensor& bytes, const at::Tensor& values, bool add) const {
  check_wire(wire);
  if (add) {
    values.add_(bytes.view(at::kBFloat16));
  } else {
    values.copy_(bytes.view(at::kBFloat16));
  }
}

void Kernels::rope(const at::Tensor& heads, const at::Tensor& cosines, const at::Tensor& sines,
                   float sign, const at::Tensor& out) const {
  const Tensors from = heads.chunk(2, -1);
  Tensors to = out.chunk(2, -1);
  at::mul_out(to[0], from[0], cosines).addcmul_(from[1], sines, -sign);
  at::mul_out(to[1], from[1], cosines).addcmul_(from[0], sines, sign);
}

void Kernels::swiglu(const at::Tensor& gate_up, const at::Tensor& out) const {
  const Tensors halves = gate_up.chunk(2, 1);
  at::Tensor result = out;
  at::silu_out(result, halves[0]).mul_(halves[1]);
}

void Kernels::swiglu_backward(const at::Tensor& gate_up, const at::Tensor& gradient,
                              const at::Tensor& out) const {
  const Tensors from = gate_up.chunk(2, 1);
  Tensors to = out.chunk(2, 1);
  at::silu_backward_out(to[0], at::mul_out(to[1], gradient, from[1]), from[0]);
  at::silu_out(to[1], from[0]).mul_(gradient);
}

void Kernels::softmax_sums(const at::Tensor& logits, const at::Tensor& targets,
                           const at::Tensor& sums) const {
  sums[0].copy_(logits.amax(1));
  sums[1].copy_(softmax_weights(logits, sums[0]).sum(1));
  sums[1].add_(logits.amin(1).mul_(0));  // NaN for a logit of minus infinity
  sums[2].copy_(
      logits.gather(1, targets.clamp_min(0).unsqueeze(1)).squeeze(1).masked_fill(targets.lt(0), 0));
}

void Kernels::logit_gradients(const at::Tensor& logits, const at::Tensor& targets,
                              const at::Tensor& largest, const at::Tensor& factors,
                              float scale) const {
  const at::Tensor gradients = softmax_weights(logits, largest).mul_(factors.unsqueeze(1));
  const at::Tensor corrections = targets.ge(0).to(gradients.scalar_type()).mul_(-scale);
  logits.copy_(
      gradients.scatter_add_(1, targets.clamp_min(0).unsqueeze(1), corrections.unsqueeze(1)));
}

}  // namespace farspan
