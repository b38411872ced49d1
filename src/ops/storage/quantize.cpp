#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>

#include "ops/codec/scalar.h"
#include "ops/cpu/targets.h"
#include "ops/storage/storage.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/storage/quantize.cpp"
// clang-format off
#include <hwy/foreach_target.h>
#include <hwy/highway.h>
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace farspan::storage::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;
using scalar::Bf16;

// NF4's scales to try, as multiples of a group's absmax. Its levels are not symmetric.
constexpr std::array kFactors{1.0F, -1.0F, 0.94F, -0.94F, 1.06F, -1.06F, 0.88F, -0.88F};
using Trials = std::array<float, kFactors.size()>;

HWY_INLINE float rounded_to_bf16(float value) {
  return Bf16::value(Bf16::code(value));
}

HWY_INLINE float inverse_of(float scale) {
  return std::isnormal(scale) ? 1 / scale : 0;
}

// Between the level `code` and the one before it.
HWY_INLINE float boundary(int code) {
  return (nf4_table()[code - 1] + nf4_table()[code]) / 2;
}

// Each lane tries one scale, so errors are added in the same order on every processor.
HWY_INLINE float best_nf4_scale(const float* group, float absmax) {
  Trials scales{};
  Trials inverses{};
  Trials errors{};
  for (size_t i = 0; i < scales.size(); ++i) {
    scales[i] = rounded_to_bf16(absmax * kFactors[i]);
    inverses[i] = inverse_of(scales[i]);
  }
  const hn::CappedTag<float, kFactors.size()> tag;
  for (size_t first = 0; first < scales.size(); first += hn::Lanes(tag)) {
    auto sum = hn::Zero(tag);
    for (int i = 0; i < kGroupValues; ++i) {
      const auto value = hn::Set(tag, group[i]);
      const auto scaled = value * hn::LoadU(tag, &inverses[first]);
      auto level = hn::Set(tag, nf4_table()[0]);
#pragma GCC unroll 16
      for (int code = 1; code < kNf4Levels; ++code) {
        level = hn::IfThenElse(scaled > hn::Set(tag, boundary(code)),
                               hn::Set(tag, nf4_table()[code]), level);
      }
      const auto error = level * hn::LoadU(tag, &scales[first]) - value;
      sum = sum + error * error;
    }
    hn::StoreU(sum, tag, &errors[first]);
  }
  return scales[std::ranges::min_element(errors) - errors.begin()];
}

// Writes a code per byte, and returns the scale.
HWY_INLINE float quantize_group(StorageFormat format, const float* group, uint8_t* codes) {
  uint32_t largest = 0;
  for (int i = 0; i < kGroupValues; ++i)
    largest = std::max(largest, scalar::magnitude_bits(group[i]));
  const float absmax = scalar::from_bits(largest);
  if (format == StorageFormat::kInt8) {
    constexpr float kMax = scalar::Int8::kMax;
    const float scale = rounded_to_bf16(absmax / kMax);
    const float inverse = inverse_of(scale);
    for (int i = 0; i < kGroupValues; ++i)
      codes[i] = scalar::Int8::code(std::clamp(group[i] * inverse, -kMax, kMax));
    return scale;
  }
  const float scale = best_nf4_scale(group, absmax);
  const float inverse = inverse_of(scale);
  for (int i = 0; i < kGroupValues; ++i) {
    int below = 0;
#pragma GCC unroll 16
    for (int code = 1; code < kNf4Levels; ++code)
      below += group[i] * inverse > boundary(code) ? 1 : 0;
    codes[i] = static_cast<uint8_t>(below);
  }
  return scale;
}

void quantize_blocks(const Encoding& task, int64_t first, int64_t end) {
  const StorageFormat format = task.to.format;
  for (int64_t block = first; block < end; ++block) {
    std::array<float, kBlockValues> values{};
    const int64_t start = block * kBlockValues;
    std::copy_n(task.from + start, std::min(kBlockValues, task.count - start), values.begin());
    std::array<uint16_t, kBlockValues / kGroupValues> scales{};
    std::array<uint8_t, kBlockValues> codes{};
    for (size_t i = 0; i < scales.size(); ++i) {
      const size_t place = i * kGroupValues;
      scales[i] = Bf16::code(quantize_group(format, &values[place], &codes[place]));
    }
    if (format == StorageFormat::kNf4) {
      for (int i = 0; i < kBlockValues / 2; ++i) codes[i] |= codes[i + kBlockValues / 2] << 4;
    }
    uint8_t* const bytes = static_cast<uint8_t*>(task.to.data) + block * block_bytes(format);
    std::memcpy(bytes, scales.data(), kGroupScaleBytes);
    std::memcpy(bytes + kGroupScaleBytes, codes.data(), block_bytes(format) - kGroupScaleBytes);
  }
}

}  // namespace
}  // namespace farspan::storage::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace farspan::storage {

HWY_EXPORT(quantize_blocks);

void quantize(const Encoding& task, int64_t first, int64_t end) {
  HWY_DYNAMIC_DISPATCH(quantize_blocks)(task, first, end);
}

}  // namespace farspan::storage
#endif
