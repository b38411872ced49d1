// What the CPU kernels share, for one Highway target. Include it after hwy/highway.h.
#if defined(FARSPAN_LANES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef FARSPAN_LANES_INL_H
#undef FARSPAN_LANES_INL_H
#else
#define FARSPAN_LANES_INL_H
#endif

#include <numbers>

#include "ops/formulas/matrix.h"

HWY_BEFORE_NAMESPACE();
namespace farspan::kernel::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using Tag = hn::ScalableTag<float>;
using Vector = hn::Vec<Tag>;
constexpr Tag kTag;
constexpr hn::CappedTag<float, 1> kSingle;
constexpr auto kLanes = static_cast<int64_t>(hn::MaxLanes(kTag));

template <typename D>
HWY_INLINE hn::Vec<D> load(D tag, const float* values) {
  return hn::LoadU(tag, values);
}

template <typename D>
HWY_INLINE hn::Vec<D> load(D tag, const Bf16* values) {
  const auto halves = hn::LoadU(hn::Rebind<uint16_t, D>(), &values->bits);
  return hn::BitCast(tag, hn::ShiftLeft<16>(hn::PromoteTo(hn::RebindToUnsigned<D>(), halves)));
}

template <typename V>
HWY_INLINE void store(V vector, float* values) {
  hn::StoreU(vector, hn::DFromV<V>(), values);
}

// Rounds to nearest even, as ATen does.
template <typename V>
HWY_INLINE void store(V vector, Bf16* values) {
  const hn::RebindToUnsigned<hn::DFromV<V>> words;
  const hn::Rebind<uint16_t, decltype(words)> halves;
  const auto bits = hn::BitCast(words, vector);
  const auto bias = (hn::ShiftRight<16>(bits) & hn::Set(words, 1)) + hn::Set(words, 0x7FFF);
  const auto rounded = hn::IfThenElse(hn::RebindMask(words, hn::Eq(vector, vector)),
                                      hn::ShiftRight<16>(bits + bias), hn::Set(words, 0x7FC0));
  hn::StoreU(hn::DemoteTo(halves, hn::BitCast(hn::RebindToSigned<decltype(words)>(), rounded)),
             halves, &values->bits);
}

// Calls body(tag, index) for whole vectors, then for single values.
template <typename Body>
HWY_INLINE void for_each(int64_t count, const Body& body) {
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) body(kTag, i);
  for (; i < count; ++i) body(kSingle, i);
}

// The sum of term(tag, index), visited as in for_each().
template <typename Term>
HWY_INLINE float sum_of(int64_t count, const Term& term) {
  Vector sums = hn::Zero(kTag);
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) sums = sums + term(kTag, i);
  float sum = hn::GetLane(hn::SumOfLanes(kTag, sums));
  for (; i < count; ++i) sum += hn::GetLane(term(kSingle, i));
  return sum;
}

template <typename V>
HWY_INLINE V constant(V /*like*/, float value) {
  return hn::Set(hn::DFromV<V>(), value);
}

// exp(power) for a power below 88. It is flushed to 0 where it is negligible, because arithmetic on
// subnormals is slow. Highway's Exp takes twice as long and does not propagate NaN.
template <typename V>
HWY_INLINE V fast_exp(V power) {
  const hn::DFromV<V> tag;
  // The sum's lowest bits are the exponent field of the nearest power of two.
  const V shift = hn::Set(tag, 0x1.8p23F + 127);
  const V sum = hn::MulAdd(power, hn::Set(tag, std::numbers::log2e_v<float>), shift);
  const V rest = hn::NegMulAdd(sum - shift, hn::Set(tag, std::numbers::ln2_v<float>), power);
  V series = hn::Set(tag, 1.0F / 720);
#pragma GCC unroll 6
  for (const float term : {1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1.0F, 1.0F})
    series = hn::MulAdd(series, rest, hn::Set(tag, term));
  const auto bits = hn::ShiftLeft<23>(hn::BitCast(hn::RebindToUnsigned<hn::DFromV<V>>(), sum));
  return hn::IfThenZeroElse(power < hn::Set(tag, -40), series * hn::BitCast(tag, bits));
}

template <typename Value>
void store_rows(Matrix<float> from, int64_t rows, int64_t columns, Matrix<Value> to) {
  for (int64_t row = 0; row < rows; ++row)
    for_each(columns,
             [&](auto tag, int64_t i) HWY_ATTR { store(load(tag, from[row] + i), to[row] + i); });
}

}  // namespace farspan::kernel::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
