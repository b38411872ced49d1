#pragma once

#include <ATen/core/Tensor.h>

#include <string>

#include "ops/codec/wire.h"
#include "ops/stored_values.h"

namespace farspan {

// The operations that Farspan has kernels of its own for, on one kind of device. This class is
// their plain twin in ATen's operators, which runs on any device and dtype. Subclasses fuse each
// into one pass. On a GPU they are queued on the current stream.
class Kernels {
 public:
  // The fastest that work on the device.
  static const Kernels& on(c10::Device device);
  // Gives a device type of the caller's own its kernels, before any thread asks for them.
  static void install(c10::DeviceType type, const Kernels& kernels);

  explicit Kernels(std::string why_plain = "") : why_plain_(std::move(why_plain)) {}
  virtual ~Kernels() = default;

  // Why a device has only the twins, and the remedy; empty if it has fused kernels.
  const std::string& why_plain() const { return why_plain_; }
  // Throws InputError unless these can encode `wire`. The twins can only cast to bf16.
  void check_wire(Wire wire) const;
  // Throws InputError unless these can use storage formats, which the twins cannot.
  void check_storage() const;

  // As in ops/codec/codec.h, for flat, contiguous tensors.
  virtual void encode(Wire wire, const at::Tensor& values, const at::Tensor& bytes) const;
  virtual void decode(Wire wire, const at::Tensor& bytes, const at::Tensor& values, bool add) const;

  // As in ops/storage/arrays.h, whose own twins are those of storage::plain.
  virtual void decode_stored(const StoredValues& stored, const at::Tensor& values) const;
  virtual void update_compact(const CompactUpdate& update) const;

  // The results of the rest are contiguous.

  // Rotates each pair (x[i], x[i + head_dim / 2]) of [token, head, head_dim] by its angle times
  // `sign`. The `cosines` and `sines` are [token, 1, head_dim / 2].
  virtual void rope(const at::Tensor& heads, const at::Tensor& cosines, const at::Tensor& sines,
                    float sign, const at::Tensor& out) const;

  // silu(gate) * up, where `gate_up` is [token, 2 * size] with the gate first.
  virtual void swiglu(const at::Tensor& gate_up, const at::Tensor& out) const;
  virtual void swiglu_backward(const at::Tensor& gate_up, const at::Tensor& gradient,
                               const at::Tensor& out) const;

  // `logits` is [token, vocabulary], and `targets` has a column for each token, or else -1. The
  // fp32 `sums` are [3, token]: the largest logit, the sum of exp(logit - largest), and the
  // target's logit or else 0. That sum is NaN if any logit is not finite.
  virtual void softmax_sums(const at::Tensor& logits, const at::Tensor& targets,
                            const at::Tensor& sums) const;
  // Replaces each logit by its token's factor times exp(logit - largest), less `scale` if it is the
  // target. `largest` and `factors` are contiguous and fp32.
  virtual void logit_gradients(const at::Tensor& logits, const at::Tensor& targets,
                               const at::Tensor& largest, const at::Tensor& factors,
                               float scale) const;

 private:
  std::string why_plain_;
};

}  // namespace farspan
