#include "ops/bf16_gradient.h"

#include <ATen/ceil_div.h>
#include <ATen/native/CPUBlas.h>

#include <algorithm>
#include <array>

#include "ops/cpu/panels.h"
#include "ops/threads.h"
#include "ops/views.h"

namespace farspan {
namespace {

// A thread takes one block of the sum at a time, which stays in its L2 cache. It multiplies that
// block's panels, of which the right one stays in its L1 cache.
constexpr int64_t kBlockRows = 96;
constexpr int64_t kBlockColumns = 1024;
constexpr int64_t kPanelColumns = 64;
constexpr int64_t kPanelTokens = 256;

// oneDNN compiles and keeps a kernel for each shape, so the count of tokens is padded.
void add_panels(int64_t rows, int64_t columns, int64_t tokens, const float* left,
                const float* right, kernel::Matrix<float> sum) {
  constexpr int64_t kStep = 2 * kernel::kPanelStep;
  at::native::cpublas::brgemm(rows, columns, at::ceil_div(tokens, kStep) * kStep, kPanelTokens,
                              kPanelColumns, sum.stride, /*add_C=*/true,
                              reinterpret_cast<const at::BFloat16*>(left),
                              reinterpret_cast<const at::BFloat16*>(right), sum.first);
}

// Not every build of PyTorch has oneDNN's micro-kernel.
bool has_micro_kernel() {
  const std::array<float, kernel::kPanelStep * kPanelColumns> zeros{};
  float sum = 0;
  try {
    add_panels(1, 1, 1, zeros.data(), zeros.data(), {&sum, 1});
  } catch (const std::exception&) {
    return false;
  }
  at::native::cpublas::brgemm_release();
  return true;
}

// Returns [column panel, token / 2, column] words.
at::Tensor pack_input(const at::Tensor& input) {
  const int64_t tokens = input.size(0);
  const int64_t columns = input.size(1);
  const int64_t pairs = at::ceil_div(tokens, 2 * kernel::kPanelStep) * kernel::kPanelStep;
  const at::Tensor panels =
      input.new_empty({at::ceil_div(columns, kPanelColumns), pairs, kPanelColumns}, at::kFloat);
  const auto from = matrix_of<kernel::Bf16>(input);
  const auto to = matrix_of<float>(panels);
  const kernel::PanelKernels::Pack pack = kernel::panel_kernels().pack_right;
  for_each_range(pairs / kernel::kPanelStep, 8, [&](int64_t begin, int64_t end) {
    for (int64_t pair = begin * kernel::kPanelStep; pair < end * kernel::kPanelStep;
         pair += kernel::kPanelStep) {
      for (int64_t column = 0; column < columns; column += kPanelColumns) {
        pack(from.from(2 * pair, column), std::min(2 * kernel::kPanelStep, tokens - 2 * pair),
             std::min(kPanelColumns, columns - column),
             {to[column / kPanelColumns] + pair * kPanelColumns, kPanelColumns});
      }
    }
  });
  return panels;
}

void add_block(const at::Tensor& sum, const at::Tensor& gradient, const at::Tensor& input_panels,
               int64_t row, int64_t first_column) {
  alignas(64) std::array<float, kBlockRows * kPanelTokens / 2> left;  // NOLINT(*-member-init)
  const auto right = matrix_of<float>(input_panels);
  const int64_t rows = std::min(kBlockRows, sum.size(0) - row);
  const int64_t end = std::min(first_column + kBlockColumns, sum.size(1));
  for (int64_t token = 0; token < gradient.size(0); token += kPanelTokens) {
    const int64_t tokens = std::min(kPanelTokens, gradient.size(0) - token);
    kernel::panel_kernels().pack_left(matrix_of<kernel::Bf16>(gradient).from(token, row), tokens,
                                      rows, {left.data(), kPanelTokens / 2});
    for (int64_t column = first_column; column < end; column += kPanelColumns) {
      add_panels(rows, std::min(kPanelColumns, end - column), tokens, left.data(),
                 right[column / kPanelColumns] + token / 2 * kPanelColumns,
                 matrix_of<float>(sum).from(row, column));
    }
  }
}

}  // namespace

bool try_add_bf16_gradient(const at::Tensor& sum, const at::Tensor& gradient,
                           const at::Tensor& input) {
  if (gradient.scalar_type() != at::kBFloat16 || input.scalar_type() != at::kBFloat16 ||
      gradient.size(0) != input.size(0) || !suits_kernels(gradient) || !suits_kernels(input) ||
      !kernel::has_bf16_instructions())
    return false;
  static const bool kHasMicroKernel = has_micro_kernel();
  if (!kHasMicroKernel) return false;

  const at::Tensor input_panels = pack_input(input);
  const int64_t row_blocks = at::ceil_div(sum.size(0), kBlockRows);
  const int64_t blocks = row_blocks * at::ceil_div(sum.size(1), kBlockColumns);
  for_each_range(blocks, 1, [&](int64_t begin, int64_t end) {
    for (int64_t block = begin; block < end; ++block) {
      add_block(sum, gradient, input_panels, block % row_blocks * kBlockRows,
                block / row_blocks * kBlockColumns);
    }
    at::native::cpublas::brgemm_release();
  });
  return true;
}

}  // namespace farspan
