#pragma once

#include <cfloat>
#include <cmath>

#include "ops/codec/warp.h"
#include "ops/formulas/matrix.h"

// The GPU's fused kernels, which ops/kernels.h describes. A warp takes one row, and each of its
// lanes a pack of adjacent values at a time. Tests run this on the CPU, as they do
// ops/codec/warp.h.
namespace farspan::warp {

using kernel::Matrix;

FARSPAN_HOST_DEVICE inline float constant(float /*like*/, float value) {
  return value;
}

FARSPAN_HOST_DEVICE inline float exponential(float power) {
  return expf(power);
}

#include "ops/formulas/formulas-inl.h"

constexpr int kPackValues = 8;
constexpr int kWarpValues = kLanes * kPackValues;

template <typename Value>
struct alignas(16) Pack {
  Value values[kPackValues];

  FARSPAN_HOST_DEVICE Value& operator[](int i) { return values[i]; }
};

FARSPAN_HOST_DEVICE inline void convert(float from, float& to) {
  to = from;
}

FARSPAN_HOST_DEVICE inline void convert(kernel::Bf16 from, float& to) {
  to = scalar::Bf16::value(from.bits);
}

FARSPAN_HOST_DEVICE inline void convert(float from, kernel::Bf16& to) {
  to.bits = scalar::Bf16::code(from);
}

FARSPAN_HOST_DEVICE inline bool is_whole_pack(const void* values, int64_t left) {
  return left >= kPackValues && reinterpret_cast<uintptr_t>(values) % alignof(Pack<float>) == 0;
}

// `left` values remain in the row. Those of the pack that lie past them are zero.
template <typename Value>
FARSPAN_HOST_DEVICE Pack<float> load_pack(const Value* values, int64_t left) {
  Pack<Value> stored{};
  if (is_whole_pack(values, left)) {
    stored = *reinterpret_cast<const Pack<Value>*>(values);
  } else {
    for (int i = 0; i < kPackValues; ++i) stored[i] = i < left ? values[i] : Value{};
  }
  Pack<float> pack{};
  for (int i = 0; i < kPackValues; ++i) convert(stored[i], pack[i]);
  return pack;
}

template <typename Value>
FARSPAN_HOST_DEVICE void store_pack(Pack<float> pack, Value* values, int64_t left) {
  Pack<Value> stored{};
  for (int i = 0; i < kPackValues; ++i) convert(pack[i], stored[i]);
  if (is_whole_pack(values, left)) {
    *reinterpret_cast<Pack<Value>*>(values) = stored;
    return;
  }
  for (int i = 0; i < kPackValues; ++i) {
    if (i < left) values[i] = stored[i];
  }
}

template <typename Value>
struct Rope {
  Matrix<Value> in, cosines, sines, out;
  int heads;
  int half_dim;
  float sign;

  template <typename Warp>
  FARSPAN_HOST_DEVICE void operator()(Warp& warp, int64_t row) const {
    const int packs = (half_dim + kPackValues - 1) / kPackValues;  // in half a head
    for (int pack = warp.lane; pack < heads * packs; pack += kLanes) {
      const int angle = pack % packs * kPackValues;
      const int start = pack / packs * 2 * half_dim + angle;
      const int left = half_dim - angle;
      Pack<float> first = load_pack(in[row] + start, left);
      Pack<float> second = load_pack(in[row] + start + half_dim, left);
      Pack<float> cosine = load_pack(cosines[row] + angle, left);
      Pack<float> sine = load_pack(sines[row] + angle, left);
      for (int i = 0; i < kPackValues; ++i) {
        const Two<float> result = rotated(first[i], second[i], cosine[i], sine[i] * sign);
        first[i] = result.first;
        second[i] = result.second;
      }
      store_pack(first, out[row] + start, left);
      store_pack(second, out[row] + start + half_dim, left);
    }
  }
};

template <typename Value>
struct Swiglu {
  Matrix<Value> in, out;
  int64_t size;

  template <typename Warp>
  FARSPAN_HOST_DEVICE void operator()(Warp& warp, int64_t row) const {
    for (int64_t start = warp.lane * kPackValues; start < size; start += kWarpValues) {
      Pack<float> gate = load_pack(in[row] + start, size - start);
      Pack<float> up = load_pack(in[row] + size + start, size - start);
      for (int i = 0; i < kPackValues; ++i) gate[i] = gated(gate[i], up[i]);
      store_pack(gate, out[row] + start, size - start);
    }
  }
};

template <typename Value>
struct SwigluBackward {
  Matrix<Value> in, gradients, out;
  int64_t size;

  template <typename Warp>
  FARSPAN_HOST_DEVICE void operator()(Warp& warp, int64_t row) const {
    for (int64_t start = warp.lane * kPackValues; start < size; start += kWarpValues) {
      Pack<float> gate = load_pack(in[row] + start, size - start);
      Pack<float> up = load_pack(in[row] + size + start, size - start);
      Pack<float> gradient = load_pack(gradients[row] + start, size - start);
      for (int i = 0; i < kPackValues; ++i) {
        const Two<float> result = gated_gradients(gate[i], up[i], gradient[i]);
        gate[i] = result.first;
        up[i] = result.second;
      }
      store_pack(gate, out[row] + start, size - start);
      store_pack(up, out[row] + size + start, size - start);
    }
  }
};

// It reads the logits once. Each lane rescales its sum whenever it meets a larger logit.
template <typename Value>
struct SoftmaxSums {
  Matrix<Value> logits;
  const int64_t* targets;
  Matrix<float> sums;
  int64_t size;

  template <typename Warp>
  FARSPAN_HOST_DEVICE void operator()(Warp& warp, int64_t row) const {
    float largest = -FLT_MAX;
    float sum = 0;
    for (int64_t start = warp.lane * kPackValues; start < size; start += kWarpValues) {
      Pack<float> pack = load_pack(logits[row] + start, size - start);
      const float before = largest;
      for (int i = 0; i < kPackValues; ++i)
        largest = start + i < size ? fmaxf(largest, pack[i]) : largest;
      sum *= exponential(before - largest);
      for (int i = 0; i < kPackValues; ++i)
        sum += start + i < size ? softmax_weight(pack[i], largest) : 0;
    }
    for (int distance = 1; distance < kLanes; distance *= 2) {
      const float other_largest =
          scalar::from_bits(warp.shuffle_xor(scalar::to_bits(largest), distance));
      const float other_sum = scalar::from_bits(warp.shuffle_xor(scalar::to_bits(sum), distance));
      const float both = fmaxf(largest, other_largest);
      sum = sum * exponential(largest - both) + other_sum * exponential(other_largest - both);
      largest = both;
    }
    if (warp.lane != 0) return;
    sums[0][row] = largest;
    sums[1][row] = sum;
    convert(targets[row] < 0 ? Value{} : logits[row][targets[row]], sums[2][row]);
  }
};

template <typename Value>
struct LogitGradients {
  Matrix<Value> logits;
  const int64_t* targets;
  const float* largest;
  const float* factors;
  int64_t size;
  float scale;

  template <typename Warp>
  FARSPAN_HOST_DEVICE void operator()(Warp& warp, int64_t row) const {
    const int64_t target = targets[row];
    const float offset = largest[row];
    const float factor = factors[row];
    for (int64_t start = warp.lane * kPackValues; start < size; start += kWarpValues) {
      Pack<float> pack = load_pack(logits[row] + start, size - start);
      for (int i = 0; i < kPackValues; ++i)
        pack[i] = softmax_weight(pack[i], offset) * factor - (start + i == target ? scale : 0);
      store_pack(pack, logits[row] + start, size - start);
    }
  }
};

}  // namespace farspan::warp
