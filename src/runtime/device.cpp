#include "runtime/device.h"

#include <ATen/ATen.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <utility>

namespace farspan {
namespace {

c10::Stream current_stream(c10::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

}  // namespace

StreamEvent::StreamEvent(c10::Device device) : device_(device) {
  if (device.is_cpu()) return;
  event_ = std::make_shared<c10::Event>(device.type());
  event_->record(current_stream(device));
}

void StreamEvent::wait() const {
  if (event_) event_->block(current_stream(device_));
}

void StreamEvent::synchronize() const {
  if (event_) event_->synchronize();
}

std::optional<c10::Stream> side_stream(c10::Device device) {
  if (device.is_cpu()) return std::nullopt;
  return c10::impl::VirtualGuardImpl(device.type())
      .getStreamFromGlobalPool(device, /*isHighPriority=*/true);
}

void LeadLimit::mark(c10::Device device) {
  before_last_.synchronize();
  before_last_ = std::exchange(last_, StreamEvent(device));
}

void record_stream(const at::Tensor& tensor) {
  if (tensor.is_cpu() || tensor.numel() == 0) return;
  c10::impl::VirtualGuardImpl(tensor.device().type())
      .recordDataPtrOnStream(tensor.storage().data_ptr(), current_stream(tensor.device()));
}

at::Tensor staging_bytes(int64_t count, c10::Device device) {
  return at::empty({count}, at::dtype(at::kByte).pinned_memory(!device.is_cpu()));
}

at::Tensor upload(const at::Tensor& values, c10::Device device) {
  if (values.device() == device) return values;
  // PyTorch does not reuse the pinned memory until the copy has run.
  return values.pin_memory().to(device, /*non_blocking=*/true);
}

at::Tensor download(const at::Tensor& values) {
  if (values.is_cpu()) return values;
  return at::empty(values.sizes(), at::dtype(values.dtype()).pinned_memory(true)).copy_(values);
}

}  // namespace farspan
