#pragma once

#include "ops/cuda/rows.h"
#include "ops/kernels.h"
#include "ops/storage/scalar_lanes.h"
#include "ops/views.h"

namespace farspan {

// Gives tensors to the bodies of ops/cuda/rows.h and ops/storage/scalar_lanes.h.
// `Launcher::run(like, warps, body)` runs that many warps where the tensor `like` is: on a GPU, or
// in tests on the CPU.
template <typename Launcher>
class WarpKernels : public Kernels {
 public:
  void decode_stored(const StoredValues& stored, const at::Tensor& values) const override {
    by_block(values, decoding_task(stored, values));
  }

  void update_compact(const CompactUpdate& update) const override {
    by_block(update.master.data(), update.task());
  }

  void rope(const at::Tensor& heads, const at::Tensor& cosines, const at::Tensor& sines, float sign,
            const at::Tensor& out) const override {
    if (!suits_kernels(heads)) return Kernels::rope(heads, cosines, sines, sign, out);
    with_value_type(heads, [&]<typename Value>(Value) {
      by_row(heads, warp::Rope<Value>{matrix_of<Value>(heads), matrix_of<Value>(cosines),
                                      matrix_of<Value>(sines), matrix_of<Value>(out),
                                      static_cast<int>(heads.size(1)),
                                      static_cast<int>(heads.size(2) / 2), sign});
    });
  }

  void swiglu(const at::Tensor& gate_up, const at::Tensor& out) const override {
    if (!suits_kernels(gate_up)) return Kernels::swiglu(gate_up, out);
    with_value_type(gate_up, [&]<typename Value>(Value) {
      by_row(out,
             warp::Swiglu<Value>{matrix_of<Value>(gate_up), matrix_of<Value>(out), out.size(1)});
    });
  }

  void swiglu_backward(const at::Tensor& gate_up, const at::Tensor& gradient,
                       const at::Tensor& out) const override {
    if (!suits_kernels(gate_up) || !suits_kernels(gradient))
      return Kernels::swiglu_backward(gate_up, gradient, out);
    with_value_type(gate_up, [&]<typename Value>(Value) {
      by_row(out, warp::SwigluBackward<Value>{matrix_of<Value>(gate_up), matrix_of<Value>(gradient),
                                              matrix_of<Value>(out), gradient.size(1)});
    });
  }

  void softmax_sums(const at::Tensor& logits, const at::Tensor& targets,
                    const at::Tensor& sums) const override {
    if (!suits_kernels(logits)) return Kernels::softmax_sums(logits, targets, sums);
    with_value_type(logits, [&]<typename Value>(Value) {
      by_row(logits,
             warp::SoftmaxSums<Value>{matrix_of<Value>(logits), targets.const_data_ptr<int64_t>(),
                                      matrix_of<float>(sums), logits.size(1)});
    });
  }

  void logit_gradients(const at::Tensor& logits, const at::Tensor& targets,
                       const at::Tensor& largest, const at::Tensor& factors,
                       float scale) const override {
    if (!suits_kernels(logits))
      return Kernels::logit_gradients(logits, targets, largest, factors, scale);
    with_value_type(logits, [&]<typename Value>(Value) {
      by_row(logits, warp::LogitGradients<Value>{
                         matrix_of<Value>(logits), targets.const_data_ptr<int64_t>(),
                         largest.const_data_ptr<float>(), factors.const_data_ptr<float>(),
                         logits.size(1), scale});
    });
  }

 private:
  template <typename Body>
  static void by_row(const at::Tensor& rows, const Body& body) {
    Launcher::run(rows, rows.size(0), body);
  }

  template <typename Task>
  static void by_block(const at::Tensor& like, const Task& task) {
    if (task.count > 0)
      Launcher::run(like, blocks_for(task.count), storage::one_by_one::BlockBody<Task>{task});
  }
};

}  // namespace farspan
