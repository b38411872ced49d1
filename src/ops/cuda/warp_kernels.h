#pragma once

#include "ops/cuda/rows.h"
#include "ops/kernels.h"
#include "ops/views.h"

namespace farspan {

// Gives tensors to the bodies of ops/cuda/rows.h. `Launcher::run(rows, body)` runs a warp for each
// row of the tensor `rows`: on a GPU, or in tests on the CPU.
template <typename Launcher>
class WarpKernels : public Kernels {
 public:
  void rope(const at::Tensor& heads, const at::Tensor& cosines, const at::Tensor& sines, float sign,
            const at::Tensor& out) const override {
    if (!suits_kernels(heads)) return Kernels::rope(heads, cosines, sines, sign, out);
    with_value_type(heads, [&]<typename Value>(Value) {
      Launcher::run(heads, warp::Rope<Value>{matrix_of<Value>(heads), matrix_of<Value>(cosines),
                                             matrix_of<Value>(sines), matrix_of<Value>(out),
                                             static_cast<int>(heads.size(1)),
                                             static_cast<int>(heads.size(2) / 2), sign});
    });
  }

  void swiglu(const at::Tensor& gate_up, const at::Tensor& out) const override {
    if (!suits_kernels(gate_up)) return Kernels::swiglu(gate_up, out);
    with_value_type(gate_up, [&]<typename Value>(Value) {
      Launcher::run(
          out, warp::Swiglu<Value>{matrix_of<Value>(gate_up), matrix_of<Value>(out), out.size(1)});
    });
  }

  void swiglu_backward(const at::Tensor& gate_up, const at::Tensor& gradient,
                       const at::Tensor& out) const override {
    if (!suits_kernels(gate_up) || !suits_kernels(gradient))
      return Kernels::swiglu_backward(gate_up, gradient, out);
    with_value_type(gate_up, [&]<typename Value>(Value) {
      Launcher::run(
          out, warp::SwigluBackward<Value>{matrix_of<Value>(gate_up), matrix_of<Value>(gradient),
                                           matrix_of<Value>(out), gradient.size(1)});
    });
  }

  void softmax_sums(const at::Tensor& logits, const at::Tensor& targets,
                    const at::Tensor& sums) const override {
    if (!suits_kernels(logits)) return Kernels::softmax_sums(logits, targets, sums);
    with_value_type(logits, [&]<typename Value>(Value) {
      Launcher::run(logits, warp::SoftmaxSums<Value>{matrix_of<Value>(logits),
                                                     targets.const_data_ptr<int64_t>(),
                                                     matrix_of<float>(sums), logits.size(1)});
    });
  }

  void logit_gradients(const at::Tensor& logits, const at::Tensor& targets,
                       const at::Tensor& largest, const at::Tensor& factors,
                       float scale) const override {
    if (!suits_kernels(logits))
      return Kernels::logit_gradients(logits, targets, largest, factors, scale);
    with_value_type(logits, [&]<typename Value>(Value) {
      Launcher::run(logits, warp::LogitGradients<Value>{
                                matrix_of<Value>(logits), targets.const_data_ptr<int64_t>(),
                                largest.const_data_ptr<float>(), factors.const_data_ptr<float>(),
                                logits.size(1), scale});
    });
  }
};

}  // namespace farspan
