#include "ops/matmul.h"

#include <ATen/ATen.h>

#include <cstdlib>

#include "base/error.h"
#include "ops/bf16_gradient.h"
#include "ops/cpu/panels.h"

// libtorch exports its oneDNN matmul, but ships no header for it. Null if a release drops it.
namespace at::native {
[[gnu::weak]] void mkldnn_matmul(const Tensor& left, const Tensor& right, const Tensor& out,
                                 float beta, float alpha);
}

namespace farspan {
namespace {

// oneDNN compiles a kernel for each new shape, which takes a millisecond or two.
constexpr int64_t kMinMultiplications = int64_t{1} << 23;
constexpr int64_t kMinDimension = 16;

// ATen's fp32 matmul uses MKL, which leaves AVX-512 unused on AMD processors. The choice depends on
// the processor and not on a timing, so that a run can be repeated bit for bit.
bool onednn_is_faster() {
  const char* setting = std::getenv("FARSPAN_PRODUCTS");
  const std::string_view wanted = setting != nullptr ? setting : "";
  if (wanted == "aten") return false;
  if (!wanted.empty())
    throw InputError("FARSPAN_PRODUCTS is '{}'; it must be aten, or not be set", wanted);
#ifdef __x86_64__
  if (!__builtin_cpu_is("amd") || !__builtin_cpu_supports("avx512f") ||
      at::native::mkldnn_matmul == nullptr)
    return false;
  try {
    const at::Tensor ones = at::ones({2, 2}, at::kFloat);
    const at::Tensor out = ones.clone();
    at::native::mkldnn_matmul(ones, ones, out, 1, 1);
    return out.equal(3 * ones);
  } catch (const c10::Error&) {
    return false;
  }
#else
  return false;
#endif
}

bool use_onednn(const at::Tensor& left, const at::Tensor& right) {
  static const bool kFaster = onednn_is_faster();
  return kFaster && left.is_cpu() && left.scalar_type() == at::kFloat &&
         right.scalar_type() == at::kFloat && left.size(1) == right.size(0) &&
         left.numel() * right.size(1) >= kMinMultiplications &&
         std::min({left.size(0), left.size(1), right.size(1)}) >= kMinDimension;
}

}  // namespace

bool is_faster_in_fp32([[maybe_unused]] const at::Tensor& left) {
#ifdef __x86_64__
  return left.is_cpu() && left.scalar_type() == at::kBFloat16 && left.size(0) >= kMinDimension &&
         !kernel::has_bf16_instructions();
#else
  return false;
#endif
}

void matmul_into(const at::Tensor& out, const at::Tensor& left, const at::Tensor& right, bool add) {
  at::Tensor result = out;
  if (use_onednn(left, right)) {
    at::native::mkldnn_matmul(left, right, out, add ? 1 : 0, 1);
  } else if (!add && is_faster_in_fp32(left) && right.dtype() == left.dtype()) {
    out.copy_(matmul_new(left.to(at::kFloat), right.to(at::kFloat)));
  } else if (!add) {
    at::mm_out(result, left, right);
  } else if (left.scalar_type() == at::kFloat) {
    out.addmm_(left, right);
  } else if (!out.is_cpu()) {
    at::addmm_out(result, out, left, right, at::kFloat);
  } else if (!try_add_bf16_gradient(out, left.t(), right)) {
    matmul_into(out, left.to(at::kFloat), right.to(at::kFloat), /*add=*/true);
  }
}

at::Tensor matmul_new(const at::Tensor& left, const at::Tensor& right) {
  at::Tensor out = left.new_empty({left.size(0), right.size(1)});
  matmul_into(out, left, right);
  return out;
}

}  // namespace farspan
