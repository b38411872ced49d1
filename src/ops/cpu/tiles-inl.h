// A matmul for operands that fit in the L1 cache, for one Highway target. Include it after
// hwy/highway.h. The operands are words of `kPerWord` values; see Note [Words].
#if defined(FARSPAN_TILES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef FARSPAN_TILES_INL_H
#undef FARSPAN_TILES_INL_H
#else
#define FARSPAN_TILES_INL_H
#endif

#include <memory>
#include <vector>

#include "ops/cpu/words-inl.h"

HWY_BEFORE_NAMESPACE();
namespace farspan::kernel::HWY_NAMESPACE {

constexpr int64_t kTileRows = 6;  // of two vectors each; with the operands, that is 16 registers

// The matmul reads its left operand one word at a time, so that operand may have any strides.
struct LeftOperand {
  const float* first;
  int64_t row_stride;
  int64_t inner_stride;
};

inline LeftOperand row_major(Matrix<float> words) {
  return {words.first, words.stride, 1};
}
inline LeftOperand transposed(Matrix<float> words) {
  return {words.first, 1, words.stride};
}

struct MatmulShape {
  int64_t rows;
  int64_t inner;    // in values
  int64_t columns;  // a multiple of the tile width
  bool add;
};

template <int64_t kPerWord>
HWY_INLINE Vector multiply_add(Vector left, Vector right, Vector sum) {
#if HWY_TARGET == HWY_AVX3
  // Highway 1.0 does not have this instruction.
  if constexpr (kPerWord == 2) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum.raw) : "v"(left.raw), "v"(right.raw));
    return sum;
  }
#endif
  return hn::MulAdd(left, right, sum);
}

template <int64_t kPerWord, int64_t kRows>
HWY_NOINLINE void matmul_tile(MatmulShape shape, LeftOperand left, Matrix<float> right,
                              Matrix<float> out) {
  const int64_t steps = hwy::DivCeil(shape.inner, kPerWord);
  for (int64_t column = 0; column < shape.columns; column += 2 * kLanes) {
    std::array<Vector, 2 * kRows> sums;
#pragma GCC unroll 12
    for (int64_t i = 0; i < 2 * kRows; ++i) {
      sums[i] = shape.add ? hn::Load(kTag, out[i / 2] + column + i % 2 * kLanes) : hn::Zero(kTag);
    }
    const float* factors = left.first;
#pragma GCC unroll 2
    for (int64_t step = 0; step < steps; ++step, factors += left.inner_stride) {
      const Vector low = hn::Load(kTag, right[step] + column);
      const Vector high = hn::Load(kTag, right[step] + column + kLanes);
#pragma GCC unroll 6
      for (int64_t row = 0; row < kRows; ++row) {
        const Vector factor = hn::Set(kTag, factors[row * left.row_stride]);
        sums[2 * row] = multiply_add<kPerWord>(factor, low, sums[2 * row]);
        sums[2 * row + 1] = multiply_add<kPerWord>(factor, high, sums[2 * row + 1]);
      }
    }
#pragma GCC unroll 12
    for (int64_t i = 0; i < 2 * kRows; ++i)
      hn::Store(sums[i], kTag, out[i / 2] + column + i % 2 * kLanes);
  }
}

// out = left @ right, or out += left @ right.
template <int64_t kPerWord>
void matmul(MatmulShape shape, LeftOperand left, Matrix<float> right, Matrix<float> out) {
  constexpr std::array kByRows{matmul_tile<kPerWord, 1>, matmul_tile<kPerWord, 2>,
                               matmul_tile<kPerWord, 3>, matmul_tile<kPerWord, 4>,
                               matmul_tile<kPerWord, 5>, matmul_tile<kPerWord, kTileRows>};
  for (int64_t row = 0; row < shape.rows; row += kTileRows) {
    kByRows[std::min(kTileRows, shape.rows - row) - 1](
        shape, {left.first + row * left.row_stride, left.row_stride, left.inner_stride}, right,
        out.from(row));
  }
}

// Matrices of zeros that are aligned, and padded to whole tiles. They are valid until the thread's
// next Scratch, which reuses their memory.
class Scratch {
 public:
  Matrix<float> zeros(int64_t rows, int64_t columns) {
    thread_local std::vector<std::vector<float>> pool;
    if (used_ == pool.size()) pool.emplace_back();
    std::vector<float>& memory = pool[used_++];
    const int64_t stride = 2 * kLanes * hwy::DivCeil(columns, 2 * kLanes);
    memory.assign(kLanes * hwy::DivCeil(rows, kLanes) * stride + kLanes, 0);
    void* start = memory.data();
    size_t space = memory.size() * sizeof(float);
    return {static_cast<float*>(std::align(sizeof(Vector), 0, start, space)), stride};
  }

 private:
  size_t used_ = 0;
};

}  // namespace farspan::kernel::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
