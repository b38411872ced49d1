#include "comm/wires.h"

#include <ATen/ops/stack.h>

#include "base/error.h"

namespace farspan {

Wire wire_for(const std::string& name, TensorKind kind) {
  if (name == "8bit") return kind == TensorKind::kGradients ? Wire::kFp8 : Wire::kInt8;
  if (name == "int4" && kind != TensorKind::kGradients) return Wire::kInt8;
  try {
    return parse_wire(name);
  } catch (const InputError& error) {
    throw InputError("{}, or 8bit", error.what());
  }
}

void WireStats::add(SquaredError sample) {
  const std::scoped_lock lock(mutex_);
  sums_.error += sample.error;
  sums_.signal += sample.signal;
}

void WireStats::add(const at::Tensor& sample) {
  const std::scoped_lock lock(mutex_);
  unread_.emplace_back(sample, StreamEvent(sample.device()));
}

SquaredError WireStats::take() {
  const std::scoped_lock lock(mutex_);
  messages_ = 0;
  std::vector<at::Tensor> samples;
  for (const auto& [sample, ready] : std::exchange(unread_, {})) {
    ready.wait();
    samples.push_back(sample);
  }
  if (!samples.empty()) {
    const at::Tensor sums = at::stack(samples).nan_to_num(0, 0, 0).sum(0).cpu();
    sums_.error += sums[0].item<double>();
    sums_.signal += sums[1].item<double>();
  }
  return std::exchange(sums_, {});
}

}  // namespace farspan
