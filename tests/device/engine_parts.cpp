// What the engine needs of a GPU beside ATen: its own kernels, and NCCL.
#include <ATen/ATen.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include <atomic>

#include "device/test_gpu.h"
#include "device/timeline.h"
#include "ops/cpu_kernels.h"

namespace farspan::test_gpu {
namespace {

// Counts one launch, and gives it its tensors.
class Launch {
 public:
  explicit Launch(std::string name) : name_(std::move(name)) { count(name_); }
  at::Tensor in(const at::Tensor& tensor) const { return host_view(tensor, false, name_); }
  at::Tensor out(const at::Tensor& tensor) const { return host_view(tensor, true, name_); }
  StoredValues in(const StoredValues& values) const {
    return values.moved([this](const at::Tensor& tensor) { return in(tensor); });
  }
  StoredValues out(const StoredValues& values) const {
    return values.moved([this](const at::Tensor& tensor) { return out(tensor); });
  }

 private:
  std::string name_;
};

class HostKernels final : public Kernels {
 public:
  void encode(Wire wire, const at::Tensor& values, const at::Tensor& bytes) const override {
    const Launch launch("encode");
    cpu_kernels().encode(wire, launch.in(values), launch.out(bytes));
  }
  void decode(Wire wire, const at::Tensor& bytes, const at::Tensor& values,
              bool add) const override {
    const Launch launch("decode");
    cpu_kernels().decode(wire, launch.in(bytes), launch.out(values), add);
  }
  void decode_stored(const StoredValues& stored, const at::Tensor& values) const override {
    const Launch launch("decode_stored");
    cpu_kernels().decode_stored(launch.in(stored), launch.out(values));
  }
  void update_compact(const CompactUpdate& update) const override {
    const Launch launch("update_compact");
    cpu_kernels().update_compact({update.step, update.key, launch.out(update.master),
                                  launch.in(update.gradient), launch.out(update.first_moment),
                                  launch.out(update.second_moment)});
  }
  void rope(const at::Tensor& heads, const at::Tensor& cosines, const at::Tensor& sines, float sign,
            const at::Tensor& out) const override {
    const Launch launch("rope");
    cpu_kernels().rope(launch.in(heads), launch.in(cosines), launch.in(sines), sign,
                       launch.out(out));
  }
  void swiglu(const at::Tensor& gate_up, const at::Tensor& out) const override {
    const Launch launch("swiglu");
    cpu_kernels().swiglu(launch.in(gate_up), launch.out(out));
  }
  void swiglu_backward(const at::Tensor& gate_up, const at::Tensor& gradient,
                       const at::Tensor& out) const override {
    const Launch launch("swiglu_backward");
    cpu_kernels().swiglu_backward(launch.in(gate_up), launch.in(gradient), launch.out(out));
  }
  void softmax_sums(const at::Tensor& logits, const at::Tensor& targets,
                    const at::Tensor& sums) const override {
    const Launch launch("softmax_sums");
    cpu_kernels().softmax_sums(launch.in(logits), launch.in(targets), launch.out(sums));
  }
  void logit_gradients(const at::Tensor& logits, const at::Tensor& targets,
                       const at::Tensor& largest, const at::Tensor& factors,
                       float scale) const override {
    const Launch launch("logit_gradients");
    cpu_kernels().logit_gradients(launch.out(logits), launch.in(targets), launch.in(largest),
                                  launch.in(factors), scale);
  }
};

// It takes only tensors on the GPU. Every collective also writes `turn`, which a rank's
// communicators share, so two that may launch in either order show as a race.
class Nccl final : public c10d::Backend {
 public:
  Nccl(c10::intrusive_ptr<c10d::Backend> host, at::Tensor turn)
      : Backend(host->getRank(), host->getSize()), host_(std::move(host)), turn_(std::move(turn)) {}

  // NOLINTNEXTLINE(readability-const-return-type): as c10d declares it
  const std::string getBackendName() const override { return "nccl2"; }

  c10::intrusive_ptr<c10d::Work> _allgather_base(at::Tensor& whole, at::Tensor& mine,
                                                 const c10d::AllgatherOptions& options) override {
    auto [out, in] = launch(whole, mine);
    return host_->_allgather_base(out, in, options);
  }
  c10::intrusive_ptr<c10d::Work> _reduce_scatter_base(
      at::Tensor& mine, at::Tensor& whole, const c10d::ReduceScatterOptions& options) override {
    auto [out, in] = launch(mine, whole);
    return host_->_reduce_scatter_base(out, in, options);
  }
  c10::intrusive_ptr<c10d::Work> allreduce(Tensors& tensors,
                                           const c10d::AllreduceOptions& options) override {
    Tensors views{launch(tensors.at(0), tensors.at(0)).first};
    return host_->allreduce(views, options);
  }
  c10::intrusive_ptr<c10d::Work> alltoall_base(at::Tensor& received, at::Tensor& sent,
                                               std::vector<int64_t>& sizes_in,
                                               std::vector<int64_t>& sizes_out,
                                               const c10d::AllToAllOptions& options) override {
    auto [out, in] = launch(received, sent);
    return host_->alltoall_base(out, in, sizes_in, sizes_out, options);
  }

 private:
  std::pair<at::Tensor, at::Tensor> launch(const at::Tensor& out, const at::Tensor& in) const {
    TORCH_CHECK(out.is_contiguous() && in.is_contiguous() && out.dtype() == in.dtype());
    const Launch collective("a collective");
    collective.out(turn_);
    return {collective.out(out), collective.in(in)};
  }

  c10::intrusive_ptr<c10d::Backend> host_;
  at::Tensor turn_;
};

}  // namespace

void install_kernels() {
  static const HostKernels kKernels;
  Kernels::install(kType, kKernels);
}

const Gpus& gpus(bool with_nccl) {
  static const auto kNextDevice = [] {
    static std::atomic<int> taken = 0;
    const c10::impl::VirtualGuardImpl runtime(kType);
    const c10::Device device(kType, static_cast<c10::DeviceIndex>(taken++ % runtime.deviceCount()));
    runtime.setDevice(device);
    return device;
  };
  static const auto kNcclOn = [](c10::Device device) -> Gpus::Wrap {
    const at::Tensor turn = at::empty({1}, device);
    // The last collective need not have run when the rank's communicators go.
    for (int stream = 1; stream < kStreams; ++stream) {
      c10::impl::VirtualGuardImpl(kType).recordDataPtrOnStream(
          turn.storage().data_ptr(), c10::Stream(c10::Stream::UNSAFE, device, stream));
    }
    return [turn](const auto& host) { return c10::make_intrusive<Nccl>(host, turn); };
  };
  static const Gpus kStaged{kNextDevice};
  static const Gpus kWithNccl{kNextDevice, kNcclOn};
  return with_nccl ? kWithNccl : kStaged;
}

}  // namespace farspan::test_gpu
