#include "ops/cpu/adamw.h"

#include "ops/cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/cpu/adamw.cpp"
// clang-format off
#include <hwy/foreach_target.h>
#include <hwy/highway.h>
#include "ops/cpu/lanes-inl.h"
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace farspan::kernel::HWY_NAMESPACE {
namespace {

// The arguments are copies, so that no store can seem to change them.
void update(AdamWStep step, AdamWValues values, int64_t begin, int64_t end) {
  float* const* fp32_copy = std::get_if<float*>(&values.copy);
  Bf16* const* bf16_copy = std::get_if<Bf16*>(&values.copy);
  for_each(end - begin, [&](auto tag, int64_t offset) HWY_ATTR {
    const int64_t i = begin + offset;
    const auto gradient = load(tag, values.gradients + i) * hn::Set(tag, step.grad_scale);
    auto first = load(tag, values.first_moments + i);
    auto second = load(tag, values.second_moments + i);
    first = hn::MulAdd(gradient - first, hn::Set(tag, step.first_share), first);
    second = hn::MulAdd(gradient * hn::Set(tag, step.second_share), gradient,
                        hn::NegMulAdd(second, hn::Set(tag, step.second_share), second));
    const auto root =
        hn::MulAdd(hn::Sqrt(second), hn::Set(tag, step.root_scale), hn::Set(tag, step.epsilon));
    const auto weight =
        hn::NegMulAdd(first / root, hn::Set(tag, step.step_size),
                      load(tag, values.weights + i) * hn::Set(tag, step.weight_scale));
    if (fp32_copy != nullptr) store(weight, *fp32_copy + i);
    if (bf16_copy != nullptr) store(weight, *bf16_copy + i);
    if (values.is_preview) return;
    store(first, values.first_moments + i);
    store(second, values.second_moments + i);
    store(weight, values.weights + i);
  });
}

}  // namespace
}  // namespace farspan::kernel::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace farspan::kernel {

HWY_EXPORT(update);

void adamw(const AdamWStep& step, const AdamWValues& values, int64_t begin, int64_t end) {
  HWY_DYNAMIC_DISPATCH(update)(step, values, begin, end);
}

}  // namespace farspan::kernel
#endif
