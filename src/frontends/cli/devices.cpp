#include "frontends/cli/devices.h"

#include <ATen/ATen.h>
#include <ATen/DeviceAccelerator.h>

#include "base/console.h"
#include "base/error.h"
#include "ops/kernel_check.h"

namespace farspan {

namespace {

void check_bf16_matmul(c10::Device device) {
  const at::Tensor ones = at::ones({8, 8}, at::dtype(at::kBFloat16).device(device));
  try {
    at::mm(ones, ones, at::kFloat);
  } catch (const c10::Error& error) {
    throw InputError(
        "{} cannot compute in bf16, which takes compute capability 8.0 ({}); use --dtype fp32 or "
        "--device cpu",
        device.str(), error.what_without_backtrace());
  }
}

}  // namespace

void resolve_device(Options& options) {
  if (options.command == Command::kCoordinator) options.device = "cpu";
  // A plan may be for GPUs that are elsewhere.
  if (options.device == "cpu" || (options.device == "cuda" && options.command == Command::kPlan))
    return;
  const bool found = at::hasCUDA();
  if (options.device == "cuda" && !found) {
    throw InputError(
        "--device is cuda, but PyTorch finds no GPU; check nvidia-smi, CUDA_VISIBLE_DEVICES and "
        "that PyTorch was built for CUDA, or use --device cpu");
  }
  options.device = found ? "cuda" : "cpu";
}

c10::Device open_device(const Options& options, int local_rank) {
  if (options.device == "cpu" || !at::hasCUDA()) return c10::kCPU;
  at::globalContext().lazyInitDevice(c10::kCUDA);
  const c10::Device device(c10::kCUDA,
                           static_cast<c10::DeviceIndex>(local_rank % at::getNumGPUs()));
  at::accelerator::setDeviceIndex(device.index());
  if (options.dtype != "fp32") check_bf16_matmul(device);
  check_kernels(device);
  if (const std::string& reason = Kernels::on(device).why_plain(); !reason.empty())
    Console(local_rank != 0)
        .warn("Farspan is slower on this GPU than it could be, since " + reason);
  return device;
}

void expect_many_attention_shapes() {
  at::globalContext().setSDPUseCuDNN(false);
}

}  // namespace farspan
