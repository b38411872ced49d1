#include "ops/cpu_kernels.h"

#include "ops/codec/codec.h"
#include "ops/cpu/rows.h"
#include "ops/storage/storage.h"
#include "ops/threads.h"
#include "ops/views.h"

namespace farspan {
namespace {

// Calls body(kernels, row, row_of) for each row of `first`. `row_of(tensor)` points to that row of
// any tensor of the same dtype.
template <typename Body>
void run_by_row(const at::Tensor& first, const Body& body) {
  with_value_type(first, [&]<typename Value>(Value) {
    const kernel::RowKernels<Value> kernels = kernel::row_kernels<Value>();
    for_each_row(first.size(0), [&](int64_t row) {
      body(kernels, row, [row](const at::Tensor& values) { return matrix_of<Value>(values)[row]; });
    });
  });
}

template <typename Task>
void run_by_block(const Task& task) {
  for_each_block_range(task.count,
                       [&](int64_t first, int64_t end) { storage::run(task, first, end); });
}

class CpuKernels final : public Kernels {
 public:
  void encode(Wire wire, const at::Tensor& values, const at::Tensor& bytes) const override {
    farspan::encode(wire, floats_of(values), start_of(bytes));
  }

  void decode(Wire wire, const at::Tensor& bytes, const at::Tensor& values,
              bool add) const override {
    (add ? decode_add : farspan::decode)(wire, start_of(bytes), floats_of(values));
  }

  void decode_stored(const StoredValues& stored, const at::Tensor& values) const override {
    run_by_block(decoding_task(stored, values));
  }

  void update_compact(const CompactUpdate& update) const override { run_by_block(update.task()); }

  void rope(const at::Tensor& heads, const at::Tensor& cosines, const at::Tensor& sines, float sign,
            const at::Tensor& out) const override {
    if (!suits_kernels(heads)) return Kernels::rope(heads, cosines, sines, sign, out);
    run_by_row(heads, [&](const auto& kernels, int64_t, const auto& row_of) {
      kernels.rope(row_of(heads), row_of(cosines), row_of(sines), sign, heads.size(1),
                   heads.size(2) / 2, row_of(out));
    });
  }

  void swiglu(const at::Tensor& gate_up, const at::Tensor& out) const override {
    if (!suits_kernels(gate_up)) return Kernels::swiglu(gate_up, out);
    run_by_row(gate_up, [&](const auto& kernels, int64_t, const auto& row_of) {
      kernels.swiglu(row_of(gate_up), out.size(1), row_of(out));
    });
  }

  void swiglu_backward(const at::Tensor& gate_up, const at::Tensor& gradient,
                       const at::Tensor& out) const override {
    if (!suits_kernels(gate_up) || !suits_kernels(gradient))
      return Kernels::swiglu_backward(gate_up, gradient, out);
    run_by_row(gate_up, [&](const auto& kernels, int64_t, const auto& row_of) {
      kernels.swiglu_backward(row_of(gate_up), row_of(gradient), gradient.size(1), row_of(out));
    });
  }

  void softmax_sums(const at::Tensor& logits, const at::Tensor& targets,
                    const at::Tensor& sums) const override {
    if (!suits_kernels(logits)) return Kernels::softmax_sums(logits, targets, sums);
    const auto results = matrix_of<float>(sums);
    run_by_row(logits, [&](const auto& kernels, int64_t row, const auto& row_of) {
      const kernel::SoftmaxSums found = kernels.softmax_sums(
          row_of(logits), logits.size(1), targets.const_data_ptr<int64_t>()[row]);
      results[0][row] = found.largest;
      results[1][row] = found.sum;
      results[2][row] = found.target_logit;
    });
  }

  void logit_gradients(const at::Tensor& logits, const at::Tensor& targets,
                       const at::Tensor& largest, const at::Tensor& factors,
                       float scale) const override {
    if (!suits_kernels(logits))
      return Kernels::logit_gradients(logits, targets, largest, factors, scale);
    run_by_row(logits, [&](const auto& kernels, int64_t row, const auto& row_of) {
      kernels.logit_gradients(row_of(logits), logits.size(1),
                              targets.const_data_ptr<int64_t>()[row], floats_of(largest)[row],
                              floats_of(factors)[row], scale);
    });
  }
};

}  // namespace

const Kernels& cpu_kernels() {
  static const CpuKernels kKernels;
  return kKernels;
}

}  // namespace farspan
