#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <map>
#include <memory>
#include <mutex>

#include "base/error.h"
#include "ops/codec/cuda/kernels.h"
#include "ops/cuda/cuda_kernels.h"
#include "ops/cuda/launch.h"
#include "ops/cuda/warp_kernels.h"

namespace farspan {
namespace {

// Calls launch(stream) with the tensor's GPU current. It returns CUDA's error message, or null.
template <typename Launch>
void on_current_stream(const at::Tensor& values, const Launch& launch) {
  const c10::DeviceGuard guard(values.device());
  const char* error =
      launch(c10::impl::VirtualGuardImpl(c10::kCUDA).getStream(values.device()).native_handle());
  if (error != nullptr) throw Error("a kernel failed to launch: {}", error);
}

struct CudaLauncher {
  template <typename Body>
  static void run(const at::Tensor& like, int64_t warps, const Body& body) {
    on_current_stream(like, [&](void* stream) { return cuda::launch_warps(body, warps, stream); });
  }
};

class CudaKernels final : public WarpKernels<CudaLauncher> {
 public:
  void encode(Wire wire, const at::Tensor& values, const at::Tensor& bytes) const override {
    on_current_stream(values, [&](void* stream) {
      return cuda::encode(wire, values.const_data_ptr<float>(), values.numel(),
                          bytes.data_ptr<uint8_t>(), stream);
    });
  }

  void decode(Wire wire, const at::Tensor& bytes, const at::Tensor& values,
              bool add) const override {
    on_current_stream(values, [&](void* stream) {
      return cuda::decode(wire, bytes.const_data_ptr<uint8_t>(), values.data_ptr<float>(),
                          values.numel(), add, stream);
    });
  }
};

}  // namespace

const Kernels& cuda_kernels(c10::Device device) {
  static std::mutex mutex;
  static std::map<c10::DeviceIndex, std::unique_ptr<const Kernels>> by_device;
  const std::scoped_lock lock(mutex);
  std::unique_ptr<const Kernels>& kernels = by_device[device.index()];
  if (!kernels) {
    const std::string obstacle = cuda::find_obstacle(device.index());
    kernels =
        obstacle.empty() ? std::make_unique<CudaKernels>() : std::make_unique<Kernels>(obstacle);
  }
  return *kernels;
}

}  // namespace farspan
