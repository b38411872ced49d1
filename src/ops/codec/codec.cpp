#include "ops/codec/codec.h"

#include <algorithm>
#include <array>
#include <cmath>

namespace farspan {
namespace {

constexpr int64_t kSampledBlocks = 64;

}  // namespace

SquaredError sample_error(Wire wire, std::span<const float> values, const std::byte* bytes) {
  const int64_t blocks = (std::ssize(values) + kBlockValues - 1) / kBlockValues;
  const int64_t samples = std::min(blocks, kSampledBlocks);
  std::array<float, kBlockValues> decoded{};
  SquaredError total;
  for (int64_t sample = 0; sample < samples; ++sample) {
    const int64_t first = sample * blocks / samples * kBlockValues;
    const auto block = values.subspan(first, std::min(kBlockValues, std::ssize(values) - first));
    if (!std::ranges::all_of(block, [](float value) { return std::isfinite(value); })) continue;
    decode(wire, bytes + encoded_bytes(wire, first), std::span(decoded).first(block.size()));
    for (size_t i = 0; i < block.size(); ++i) {
      const double value = block[i];
      const double error = decoded[i] - value;
      total.error += error * error;
      total.signal += value * value;
    }
  }
  return total;
}

}  // namespace farspan
