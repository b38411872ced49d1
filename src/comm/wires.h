#pragma once

#include <ATen/core/Tensor.h>

#include <atomic>
#include <memory>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "ops/codec/codec.h"
#include "runtime/device.h"

namespace farspan {

enum class TensorKind : uint8_t { kGradients, kWeights, kActivations };

// The wire that a user's name for it stands for. "8bit" means fp8 for gradients and int8 for the
// rest. int4 is only for gradients, and means int8 for the rest. Throws InputError.
Wire wire_for(const std::string& name, TensorKind kind);

// What this rank has sent of one kind of tensor, and the error that quantization has added.
class WireStats {
 public:
  std::atomic<int64_t> sent_bytes = 0;

  void add(SquaredError sample);
  // The error and the signal, on a GPU. They are read only by take(), to avoid a device sync.
  void add(const at::Tensor& sample);
  // For errors that are costly to measure: true for the first message after take(), and then now
  // and again. The period is prime, so that it meets every kind of message in a layer.
  bool wants_sample() { return messages_++ % 7 == 0; }
  // The sums since the last call.
  SquaredError take();

 private:
  std::atomic<int64_t> messages_ = 0;
  std::mutex mutex_;
  SquaredError sums_;
  std::vector<std::pair<at::Tensor, StreamEvent>> unread_;
};

// What a receiver must know to decode a tensor.
struct Encoding {
  // NOLINTNEXTLINE(google-explicit-constructor): a wire alone is the usual encoding
  Encoding(Wire format = Wire::kExact, bool holds_tokens = false)
      : wire(format), by_token(holds_tokens) {}

  Wire wire;
  bool by_token;  // the last dimension is the features of a token; see Note [Outliers]
};

// How a tensor is encoded for a transfer, and where that is counted, if anywhere.
struct CodecSpec {
  Wire wire = Wire::kExact;
  std::shared_ptr<WireStats> stats;
  bool by_token = false;

  Encoding encoding() const { return {wire, by_token}; }
};

}  // namespace farspan
