#include "cli/cards.h"

#include <ATen/ATen.h>
#include <ATen/DeviceAccelerator.h>

#include "base/error.h"
#include "comm/packing.h"

namespace farspan {

void settle_device(Options& options) {
  // A plan may be for cards that are elsewhere.
  if (options.device == "cpu" || (options.device == "cuda" && options.command == "plan")) return;
  const bool found = at::hasCUDA();
  if (options.device == "cuda" && !found) {
    throw InputError(
        "--device is cuda, but PyTorch finds no card; check nvidia-smi, CUDA_VISIBLE_DEVICES and "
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
  check_card_codecs(device);
  return device;
}

}  // namespace farspan
