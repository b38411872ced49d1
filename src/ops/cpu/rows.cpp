#include "ops/cpu/rows.h"

#include <cmath>

#include "ops/cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/cpu/rows.cpp"
// clang-format off
#include <hwy/foreach_target.h>
#include <hwy/highway.h>
#include "ops/cpu/lanes-inl.h"
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace farspan::kernel::HWY_NAMESPACE {
namespace {

template <typename V>
HWY_INLINE V exponential(V power) {
  return fast_exp(hn::Min(power, constant(power, 60)));
}

#include "ops/formulas/formulas-inl.h"

template <typename Value>
float rms_norm(const Value* in, const Value* weight, float epsilon, int64_t size, Value* out) {
  const float squares = sum_of(
      size, [&](auto tag, int64_t i) HWY_ATTR { return load(tag, in + i) * load(tag, in + i); });
  const float rstd = 1 / std::sqrt(squares / size + epsilon);
  for_each(size, [&](auto tag, int64_t i) HWY_ATTR {
    store(load(tag, in + i) * hn::Set(tag, rstd) * load(tag, weight + i), out + i);
  });
  return rstd;
}

template <typename Value>
void rms_norm_backward(const Value* in, const Value* weight, float rstd, const Value* grad_out,
                       int64_t size, Value* grad_in, float* grad_weight) {
  const float dot = sum_of(size, [&](auto tag, int64_t i) HWY_ATTR {
    const auto weight_term = load(tag, grad_out + i) * (load(tag, in + i) * hn::Set(tag, rstd));
    store(load(tag, grad_weight + i) + weight_term, grad_weight + i);
    return weight_term * load(tag, weight + i);
  });
  const float slope = rstd * dot / size;
  for_each(size, [&](auto tag, int64_t i) HWY_ATTR {
    const auto direct = load(tag, grad_out + i) * load(tag, weight + i);
    store(hn::NegMulAdd(load(tag, in + i), hn::Set(tag, slope), direct) * hn::Set(tag, rstd),
          grad_in + i);
  });
}

template <typename Value>
HWY_FLATTEN void swiglu(const Value* in, int64_t size, Value* out) {
  for_each(size, [&](auto tag, int64_t i) HWY_ATTR {
    store(gated(load(tag, in + i), load(tag, in + size + i)), out + i);
  });
}

template <typename Value>
HWY_FLATTEN void swiglu_backward(const Value* in, const Value* grad_out, int64_t size,
                                 Value* grad_in) {
  for_each(size, [&](auto tag, int64_t i) HWY_ATTR {
    const auto [gate, up] =
        gated_gradients(load(tag, in + i), load(tag, in + size + i), load(tag, grad_out + i));
    store(gate, grad_in + i);
    store(up, grad_in + size + i);
  });
}

template <typename Value>
HWY_FLATTEN void rope(const Value* in, const Value* cosines, const Value* sines, float sign,
                      int64_t heads, int64_t half_dim, Value* out) {
  for (int64_t head = 0; head < heads; ++head, in += 2 * half_dim, out += 2 * half_dim) {
    for_each(half_dim, [&](auto tag, int64_t i) HWY_ATTR {
      const auto [first, second] =
          rotated(load(tag, in + i), load(tag, in + half_dim + i), load(tag, cosines + i),
                  load(tag, sines + i) * hn::Set(tag, sign));
      store(first, out + i);
      store(second, out + half_dim + i);
    });
  }
}

template <typename Value>
HWY_FLATTEN SoftmaxSums softmax_sums(const Value* logits, int64_t size, int64_t target) {
  Vector maxima = hn::Set(kTag, hn::GetLane(load(kSingle, logits)));
  int64_t next = 0;
  for (; next + kLanes <= size; next += kLanes) maxima = hn::Max(maxima, load(kTag, logits + next));
  float largest = hn::GetLane(hn::MaxOfLanes(kTag, maxima));
  for (; next < size; ++next)
    largest = std::fmax(largest, hn::GetLane(load(kSingle, logits + next)));

  const float sum = sum_of(size, [&](auto tag, int64_t i) HWY_ATTR {
    return softmax_weight(load(tag, logits + i), hn::Set(tag, largest));
  });
  return {largest, sum, target < 0 ? 0 : hn::GetLane(load(kSingle, logits + target))};
}

template <typename Value>
HWY_FLATTEN void logit_gradients(Value* logits, int64_t size, int64_t target, float largest,
                                 float factor, float scale) {
  const auto scaled_probability = [&](auto tag, int64_t i) HWY_ATTR {
    return softmax_weight(load(tag, logits + i), hn::Set(tag, largest)) * hn::Set(tag, factor);
  };
  const auto of_target = scaled_probability(kSingle, target < 0 ? 0 : target);
  for_each(size,
           [&](auto tag, int64_t i) HWY_ATTR { store(scaled_probability(tag, i), logits + i); });
  if (target >= 0) store(of_target - hn::Set(kSingle, scale), logits + target);
}

template <typename Value>
constexpr RowKernels<Value> kKernels{
    rms_norm<Value>, rms_norm_backward<Value>, swiglu<Value>,         swiglu_backward<Value>,
    rope<Value>,     softmax_sums<Value>,      logit_gradients<Value>};

std::tuple<RowKernels<float>, RowKernels<Bf16>> kernels() {
  return {kKernels<float>, kKernels<Bf16>};
}

}  // namespace
}  // namespace farspan::kernel::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace farspan::kernel {

HWY_EXPORT(kernels);

std::tuple<RowKernels<float>, RowKernels<Bf16>> all_row_kernels() {
  return HWY_DYNAMIC_DISPATCH(kernels)();
}

}  // namespace farspan::kernel
#endif
