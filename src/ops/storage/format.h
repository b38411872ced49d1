#pragma once

#include <cstdint>

#include "ops/codec/wire.h"
#include "ops/formulas/matrix.h"

// CUDA code includes this header, so it must stay valid C++17.
namespace farspan {

// How values are held between steps. All but the first two formats are blocks of kBlockValues
// values. Checkpoints store the first five, so their meaning can never change.
enum class StorageFormat : uint8_t {
  kPlain,  // in a dtype of their tensor's own
  // The upper 24 bits of an fp32, as two arrays: the nearest bf16, which matmuls read, and an int8
  // that is added to its bits, in 256ths of its last one.
  kCorrectedBf16,
  kFp8,  // as Wire::kFp8
  // These two are Adam's moments. A block is an fp32 scale and a byte per value. The roots spend
  // more codes on small values, which an outlier in their block would otherwise turn into zeros.
  kSquareRoot8,  // the scale times (code / 127)^2, with the sign of the code
  kFourthRoot8,  // the scale times (code / 255)^4; only zero has the code 0
  // These two are frozen weights. A block is a bf16 scale for each group of kGroupValues values,
  // and then their codes. A scale may be negative.
  kInt8,  // the scale times the code
  kNf4,   // the scale times nf4_table()[code]; byte i has code i in its low half, and code i + 64
};

constexpr int64_t kGroupValues = 32;
constexpr int64_t kGroupScaleBytes = 2 * kBlockValues / kGroupValues;  // of a block

// The formats of a trainable weight and of all that goes with it.
struct StateFormats {
  StorageFormat master = StorageFormat::kPlain;
  StorageFormat gradient = StorageFormat::kPlain;
  StorageFormat first_moment = StorageFormat::kPlain;
  StorageFormat second_moment = StorageFormat::kPlain;

  constexpr bool is_compact() const { return gradient != StorageFormat::kPlain; }
};

FARSPAN_HOST_DEVICE constexpr bool has_blocks(StorageFormat format) {
  return format != StorageFormat::kPlain && format != StorageFormat::kCorrectedBf16;
}

// Of kBlockValues values. Plain values count as fp32.
FARSPAN_HOST_DEVICE constexpr int64_t block_bytes(StorageFormat format) {
  switch (format) {
    case StorageFormat::kPlain:
      return 4 * kBlockValues;
    case StorageFormat::kCorrectedBf16:
      return 3 * kBlockValues;
    case StorageFormat::kInt8:
      return kGroupScaleBytes + kBlockValues;
    case StorageFormat::kNf4:
      return kGroupScaleBytes + kBlockValues / 2;
    default:
      return 4 + kBlockValues;
  }
}

constexpr int64_t blocks_for(int64_t count) {
  return (count + kBlockValues - 1) / kBlockValues;
}

// Always a multiple of 4: the last block is stored whole, and corrections are padded.
constexpr int64_t stored_bytes(StorageFormat format, int64_t count) {
  if (has_blocks(format)) return blocks_for(count) * block_bytes(format);
  return format == StorageFormat::kPlain ? 4 * count : (3 * count + 3) / 4 * 4;
}

// QLoRA's 4-bit NormalFloat (Dettmers et al., 2023): quantiles of a normal distribution, and zero.
constexpr int kNf4Levels = 16;
FARSPAN_HOST_DEVICE inline const float* nf4_table() {
  static constexpr float kLevels[kNf4Levels] = {
      -1.0F,        -0.6961928F, -0.52507305F, -0.39491749F, -0.28444138F, -0.18477343F,
      -0.09105004F, 0.0F,        0.0795803F,   0.1609302F,   0.2461123F,   0.33791524F,
      0.44070983F,  0.562617F,   0.72295684F,  1.0F};
  return kLevels;
}

}  // namespace farspan
