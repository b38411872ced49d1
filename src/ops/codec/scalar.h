#pragma once

// The definition of the quantized wire formats, per value and per block. Every kernel must match
// these functions. They hold no state and call only memcpy, so GPU code can use them too.
//
// Note [Identical results]: each multiply and add below must be rounded on its own, to nearest,
// with subnormals kept. Compile with -ffp-contract=off (nvcc: --fmad=false).
//
// Note [Block layout]: an fp8 or int8 block is its scale (a little-endian fp32), then one byte per
// value. The scale is the block's absmax itself, not absmax divided by the largest code. So it
// cannot underflow, no value decodes to more than it, and the largest value decodes exactly. A
// block that holds a NaN or an infinity has a NaN scale, and so decodes to NaN throughout.

#include <cstdint>
#include <cstring>

#include "ops/formulas/matrix.h"

namespace farspan::scalar {

constexpr int kScaleBytes = 4;

constexpr int kFractionBits = 23;
constexpr uint32_t kSignBit = 0x8000'0000;
constexpr uint32_t kMagnitudeMask = 0x7FFF'FFFF;
constexpr uint32_t kExponentMask = 0x7F80'0000;
constexpr uint32_t kInfinity = kExponentMask;
constexpr uint32_t kQuietBit = 0x0040'0000;
constexpr uint32_t kNan = kInfinity | kQuietBit;

FARSPAN_HOST_DEVICE inline uint32_t to_bits(float value) {
  uint32_t bits = 0;
  std::memcpy(&bits, &value, sizeof bits);
  return bits;
}

FARSPAN_HOST_DEVICE inline float from_bits(uint32_t bits) {
  float value = 0;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

// As integers these sort like the magnitudes, with infinity and then NaN at the top.
FARSPAN_HOST_DEVICE inline uint32_t magnitude_bits(float value) {
  return to_bits(value) & kMagnitudeMask;
}

// The upper half of an fp32, rounded to nearest even. A finite value never becomes infinite.
struct Bf16 {
  static constexpr uint32_t kLargest = 0x7F7F'0000;
  static constexpr uint32_t kUnderHalf = 0x7FFF;

  FARSPAN_HOST_DEVICE static uint16_t code(float value) {
    const uint32_t magnitude = magnitude_bits(value);
    uint32_t bits = to_bits(value);
    if (magnitude < kLargest) {
      bits += kUnderHalf + ((bits >> 16) & 1);
    } else if (magnitude > kInfinity) {
      bits |= kQuietBit;  // The payload may lie wholly in the half that is dropped.
    }
    return static_cast<uint16_t>(bits >> 16);
  }

  FARSPAN_HOST_DEVICE static float value(uint16_t code) { return from_bits(uint32_t{code} << 16); }
};

// E4M3 without infinities, as torch.float8_e4m3fn. Rounds to nearest even and saturates.
struct Fp8 {
  static constexpr float kMax = 448;
  static constexpr float kMinNormal = 0x1p-6F;
  static constexpr uint32_t kSignCode = 0x80;
  static constexpr uint32_t kNanCode = 0x7F;
  static constexpr int kDroppedBits = kFractionBits - 3;
  static constexpr uint32_t kRebias = (127U - 7U) << kFractionBits;

  FARSPAN_HOST_DEVICE static uint8_t code(float value) {
    const uint32_t sign = (to_bits(value) >> 24) & kSignCode;
    uint32_t magnitude = magnitude_bits(value);
    if (magnitude > kInfinity) {
      return static_cast<uint8_t>(sign | kNanCode);
    }
    magnitude = magnitude < to_bits(kMax) ? magnitude : to_bits(kMax);

    // One ulp of `rounder` equals the fp8 step in this binade, so the addition rounds to a whole
    // number of steps. Subnormals have the step of the lowest normal binade.
    const uint32_t lowest = to_bits(kMinNormal);
    const uint32_t binade = magnitude > lowest ? magnitude & kExponentMask : lowest;
    const uint32_t rounder = binade + (kDroppedBits << kFractionBits);
    const uint32_t steps = to_bits(from_bits(magnitude) + from_bits(rounder)) - rounder;
    return static_cast<uint8_t>(sign | (((binade - lowest) >> kDroppedBits) + steps));
  }

  FARSPAN_HOST_DEVICE static float value(uint8_t code) {
    const uint32_t magnitude = code & ~kSignCode;
    if (magnitude == kNanCode) {
      return from_bits(kNan);
    }
    // Read as a normal number, a subnormal code has half its step and a spurious leading one.
    const float normal = from_bits((magnitude << kDroppedBits) + kRebias);
    const float absolute = normal < kMinNormal ? normal + normal - kMinNormal : normal;
    return from_bits(to_bits(absolute) | ((code & kSignCode) << 24));
  }
};

// Integers from -127 to 127 in two's complement. Rounds to nearest even.
struct Int8 {
  static constexpr float kMax = 127;
  // This number has an ulp of 1 and a low byte of 0, so adding it leaves the code in that byte.
  static constexpr float kRounder = 0x1.8p23F;

  // `value` must round to a number in range.
  FARSPAN_HOST_DEVICE static uint8_t code(float value) {
    return static_cast<uint8_t>(to_bits(value + kRounder));
  }

  FARSPAN_HOST_DEVICE static float value(uint8_t code) { return static_cast<int8_t>(code); }
};

// Integers from -7 to 7, stored with a bias of 8, for a block after its Hadamard rotation.
//
// Note [Rotated blocks]: a partial block is padded with zeros. Values are multiplied by kPrescale
// so that nothing overflows. Then, for each power-of-two distance from kMinDistance to 64, each
// pair (a, b) at that distance becomes (a + b, a - b). This is four interleaved Hadamard transforms
// of 32 values, and decoding inverts it by applying the same transform to the codes. Byte i holds
// code i in its low nibble and code i + 64 in its high nibble.
struct Int4 {
  static constexpr float kMax = 7;
  static constexpr float kPrescale = 1.0F / 32;
  static constexpr int kMinDistance = 4;
  static constexpr int kBias = 8;

  FARSPAN_HOST_DEVICE static uint8_t code(float value) { return (Int8::code(value) + kBias) & 0xF; }
  FARSPAN_HOST_DEVICE static float value(uint8_t code) { return (code & 0xF) - kBias; }

  // Dequantizes a sum of codes. The result may exceed the block's absmax, but never overflows.
  FARSPAN_HOST_DEVICE static float rescale(float sum, float scale) {
    const float value = sum * (1 / kMax) * scale;
    return magnitude_bits(value) == kInfinity ? from_bits(to_bits(value) - 1) : value;
  }
};

// The scale of a block whose largest magnitude_bits() is `absmax`.
FARSPAN_HOST_DEVICE inline float block_scale(uint32_t absmax) {
  return from_bits(absmax < kInfinity ? absmax : kNan);
}

// If the scale is zero or NaN, the codes carry no information and are all written as 0.
FARSPAN_HOST_DEVICE inline bool has_codes(float scale) {
  return scale > 0;
}

// Format::kMax / scale, kept as two factors because the quotient overflows for tiny scales.
struct InverseScale {
  float coarse;
  float fine;
};

template <typename Format>
FARSPAN_HOST_DEVICE InverseScale inverse_scale(float scale) {
  const float coarse = scale < 0x1p-64F ? 0x1p64F : 1.0F;
  return {coarse, Format::kMax / (scale * coarse)};
}

template <typename Format>
FARSPAN_HOST_DEVICE uint8_t encode_value(float value, InverseScale inverse) {
  return Format::code(value * inverse.coarse * inverse.fine);
}

template <typename Format>
FARSPAN_HOST_DEVICE float decode_value(uint8_t code, float scale) {
  static_assert(Format::kMax * (1 / Format::kMax) == 1,
                "the largest code must decode to the scale");
  return Format::value(code) * (1 / Format::kMax) * scale;
}

}  // namespace farspan::scalar
