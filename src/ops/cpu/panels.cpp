#include "ops/cpu/panels.h"

#include "ops/cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/cpu/panels.cpp"
// clang-format off
#include <hwy/foreach_target.h>
#include <hwy/highway.h>
#include "ops/cpu/words-inl.h"
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace farspan::kernel::HWY_NAMESPACE {
namespace {

PanelKernels kernels() {
#if HWY_TARGET == HWY_AVX3
  static_assert(kLanes == kPanelStep);
  return {pack<2, Inner::kRows, true, Bf16>, pack<2, Inner::kRows, false, Bf16>};
#else
  return {};
#endif
}

}  // namespace
}  // namespace farspan::kernel::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace farspan::kernel {

HWY_EXPORT(kernels);

PanelKernels panel_kernels() {
  return HWY_DYNAMIC_DISPATCH(kernels)();
}

bool has_bf16_instructions() {
#ifdef __x86_64__
  return panel_kernels().pack_left != nullptr && __builtin_cpu_supports("avx512bf16");
#else
  return false;
#endif
}

}  // namespace farspan::kernel
#endif
