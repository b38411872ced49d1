// Lays out the operands of a matmul, for one Highway target. Include it after hwy/highway.h.
//
// Note [Words]: a processor's bf16 instructions multiply pairs of values that are neighbours in the
// matmul's inner dimension, and add both products to one fp32 sum. So operands are packed into
// 32-bit words, which hold such a pair, or else one fp32 value. Either kind is stored as a float.
#if defined(FARSPAN_WORDS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef FARSPAN_WORDS_INL_H
#undef FARSPAN_WORDS_INL_H
#else
#define FARSPAN_WORDS_INL_H
#endif

#include <algorithm>
#include <array>
#include <type_traits>

#include "ops/cpu/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace farspan::kernel::HWY_NAMESPACE {

// Which dimension of a matrix is the inner one of the matmul.
enum class Inner : uint8_t { kRows, kColumns };

// The values at even positions of two vectors, and those at odd ones.
HWY_INLINE std::array<Vector, 2> deinterleave(Vector low, Vector high) {
#if HWY_TARGET == HWY_SCALAR
  return {low, high};
#else
  return {hn::ConcatEven(kTag, high, low), hn::ConcatOdd(kTag, high, low)};
#endif
}

// Rounds halves away from zero, which is cheaper than to even, and exact for what was bf16.
HWY_INLINE Vector pair_up(Vector first, Vector second) {
  const hn::RebindToUnsigned<Tag> words;
  const auto half = hn::Set(words, 0x8000);
  return hn::BitCast(kTag, hn::ShiftRight<16>(hn::BitCast(words, first) + half) |
                               ((hn::BitCast(words, second) + half) & hn::Set(words, 0xFFFF'0000)));
}

// One vector of words, from the values that start at `from`.
template <int64_t kPerWord, Inner kInner, typename Value>
HWY_INLINE Vector load_words(Matrix<Value> from) {
  if constexpr (kPerWord == 1) {
    return load(kTag, from[0]);
  } else if constexpr (std::is_same_v<Value, float> && kInner == Inner::kRows) {
    return pair_up(load(kTag, from[0]), load(kTag, from[1]));
  } else if constexpr (kInner == Inner::kRows) {
    const auto first = hn::BitCast(hn::RebindToUnsigned<Tag>(), load(kTag, from[0]));
    return hn::Or(hn::BitCast(kTag, hn::ShiftRight<16>(first)), load(kTag, from[1]));
  } else if constexpr (std::is_same_v<Value, Bf16>) {
    return hn::LoadU(kTag, reinterpret_cast<const float*>(from[0]));
  } else {
    const auto [even, odd] = deinterleave(load(kTag, from[0]), load(kTag, from[0] + kLanes));
    return pair_up(even, odd);
  }
}

HWY_INLINE void transpose(std::array<Vector, kLanes>& tile) {
#pragma GCC unroll 4
  for (int64_t done = 1; done < kLanes; done *= 2) {
    const std::array<Vector, kLanes> before = tile;
#pragma GCC unroll 8
    for (int64_t i = 0; i < kLanes / 2; ++i) {
      const auto [even, odd] = deinterleave(before[2 * i], before[2 * i + 1]);
      tile[i] = even;
      tile[kLanes / 2 + i] = odd;
    }
  }
}

// Writes the words of a matrix, in squares of kLanes that it fills up with zeros. `to` has room for
// whole squares.
template <int64_t kPerWord, Inner kInner, bool kTransposes, typename Value>
HWY_NOINLINE void pack(Matrix<Value> from, int64_t rows, int64_t columns, Matrix<float> to) {
  constexpr int64_t kRowStep = kInner == Inner::kRows ? kPerWord : 1;
  constexpr int64_t kColumnStep = kPerWord / kRowStep;
  constexpr int64_t kHeight = kLanes * kRowStep;
  constexpr int64_t kWidth = kLanes * kColumnStep;
  std::array<Value, kHeight * kWidth> edge;  // NOLINT(*-member-init): filled when it is needed
  for (int64_t row = 0; row < rows; row += kHeight) {
    for (int64_t column = 0; column < columns; column += kWidth) {
      Matrix<Value> source = from.from(row, column);
      if (row + kHeight > rows || column + kWidth > columns) {
        edge.fill({});
        for (int64_t i = 0; i < std::min(kHeight, rows - row); ++i)
          std::copy_n(source[i], std::min(kWidth, columns - column), &edge[i * kWidth]);
        source = {edge.data(), kWidth};
      }
      std::array<Vector, kLanes> tile;
#pragma GCC unroll 16
      for (int64_t i = 0; i < kLanes; ++i)
        tile[i] = load_words<kPerWord, kInner>(source.from(i * kRowStep));
      if constexpr (kTransposes) transpose(tile);
      const Matrix<float> target = kTransposes ? to.from(column / kColumnStep, row / kRowStep)
                                               : to.from(row / kRowStep, column / kColumnStep);
#pragma GCC unroll 16
      for (int64_t i = 0; i < kLanes; ++i) store(tile[i], target[i]);
    }
  }
}

}  // namespace farspan::kernel::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
