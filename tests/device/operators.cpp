// ATen's operators on the test GPU. Most run their CPU kernel on host views of their tensors.
#include <ATen/ATen.h>
#include <ATen/EmptyTensor.h>
#include <ATen/NativeFunctions.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include "device/cuda_only.h"
#include "device/test_gpu.h"

namespace farspan::test_gpu {
namespace {

constexpr c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

at::Tensor empty_strided(at::IntArrayRef sizes, at::IntArrayRef strides,
                         std::optional<at::ScalarType> dtype, std::optional<at::Layout> /*layout*/,
                         std::optional<at::Device> device, std::optional<bool> /*pinned*/) {
  const c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(sizes, strides, &allocator(), kKeys,
                                           c10::dtype_or_default(dtype));
}

at::Tensor empty(at::IntArrayRef sizes, std::optional<at::ScalarType> dtype,
                 std::optional<at::Layout> /*layout*/, std::optional<at::Device> device,
                 std::optional<bool> /*pinned*/, std::optional<at::MemoryFormat> format) {
  const c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(sizes, &allocator(), kKeys, c10::dtype_or_default(dtype),
                                   format);
}

// Only an empty tensor can grow, which is all that operators with an `out` need.
const at::Tensor& resize(const at::Tensor& tensor, at::IntArrayRef sizes,
                         std::optional<at::MemoryFormat> /*format*/) {
  if (tensor.sizes() != sizes) {
    TORCH_CHECK(tensor.numel() == 0, "the test GPU cannot resize a tensor that has values");
    tensor.unsafeGetTensorImpl()->set_storage_keep_dtype(tensor.new_empty(sizes).storage());
    tensor.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  }
  return tensor;  // NOLINT(bugprone-return-const-ref-from-parameter): as ATen declares it
}

at::Tensor copy(const at::Tensor& from, const at::Tensor& to, bool non_blocking) {
  TORCH_CHECK(from.is_cpu() || to.is_cpu() || from.device() == to.device(),
              "a copy between two ranks' devices");
  TORCH_CHECK(!to.is_cpu() || !non_blocking, "the test GPU cannot tell when this copy is read");
  count("aten::copy_");
  const at::Tensor source = from.is_cpu() ? from : host_view(from, false, "a copy");
  (to.is_cpu() ? to : host_view(to, true, "a copy")).copy_(source);
  const bool stages = from.is_cpu() && !(non_blocking && is_pinned(from.const_data_ptr()));
  if (to.numel() > 0 && (to.is_cpu() || stages))
    current_stream((to.is_cpu() ? from : to).device()).synchronize();
  return to;
}

// Moves the arguments of one call to the host, and its results back.
class Call {
 public:
  explicit Call(std::string name) : name_(std::move(name)) {}

  c10::IValue to_host(const c10::IValue& value, bool writes) {
    if (value.isTensor()) return to_host(value.toTensor(), writes);
    if (!value.isList() || value.isIntList() || value.isSymIntList()) return value;
    c10::impl::GenericList list(value.toList().elementType());
    for (const c10::IValue& item : value.toListRef()) list.push_back(to_host(item, writes));
    return list;
  }

  c10::IValue to_device(const c10::IValue& value) const {
    if (!value.isTensor() || !value.toTensor().defined()) return value;
    const at::Tensor& result = value.toTensor();
    const auto argument = std::ranges::find_if(
        arguments_, [&](const Argument& known) { return known.view.is_same(result); });
    if (argument != arguments_.end() && argument->tensor.numel() > 0) return argument->tensor;
    const at::Tensor tensor =
        argument != arguments_.end()
            ? argument->tensor.resize_(result.sizes())
            : at::empty_like(result, result.options().device(device_.value()));
    host_view(tensor, true, name_).copy_(result);
    return tensor;
  }

  void synchronize() const { current_stream(device_.value()).synchronize(); }

 private:
  struct Argument {
    at::Tensor tensor;
    at::Tensor view;
  };

  at::Tensor to_host(const at::Tensor& tensor, bool writes) {
    if (!tensor.defined() || (tensor.is_cpu() && tensor.dim() == 0 && !writes)) return tensor;
    TORCH_CHECK(!tensor.is_cpu() && tensor.device() == device_.value_or(tensor.device()), name_,
                " got tensors on different devices");
    device_ = tensor.device();
    const at::Tensor view = host_view(tensor, writes, name_);
    for (const Argument& known : arguments_) {
      if (known.tensor.is_same(tensor)) return known.view;
    }
    return arguments_.emplace_back(Argument{tensor, view}).view;
  }

  std::string name_;
  std::optional<c10::Device> device_;
  std::vector<Argument> arguments_;
};

// The host needs a value, or the size of a result.
bool synchronizes(const c10::OperatorHandle& op) {
  return op.hasTag(at::Tag::data_dependent_output) ||
         (op.hasTag(at::Tag::dynamic_output_shape) && op.schema().name() != "aten::index");
}

void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  count(c10::toString(op.operator_name()));
  Call call(schema.name());
  auto value = stack->end() - std::ssize(schema.arguments());
  for (const c10::Argument& argument : schema.arguments()) {
    const c10::AliasInfo* alias = argument.alias_info();
    TORCH_CHECK(alias == nullptr || alias->isWrite(), "the test GPU lacks the view ",
                schema.name());
    *value = call.to_host(*value, alias != nullptr);
    ++value;
  }
  if (!run_cuda_only(op, *stack))
    op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
  for (value = stack->end() - std::ssize(schema.returns()); value != stack->end(); ++value)
    *value = call.to_device(*value);
  if (synchronizes(op)) call.synchronize();
}

}  // namespace

void install() {
  install_runtime();
  install_kernels();
  static torch::Library aten = MAKE_TORCH_LIBRARY_IMPL(aten, PrivateUse1);
  aten.impl("empty.memory_format", empty);
  aten.impl("empty_strided", empty_strided);
  aten.impl("resize_", resize);
  aten.impl("_copy_from", copy);
  aten.impl("as_strided", at::native::as_strided_tensorimpl);
  aten.impl("view", at::native::view);
  aten.impl("_reshape_alias", at::native::_reshape_alias);
  static torch::Library rest = MAKE_TORCH_LIBRARY_IMPL(_, PrivateUse1);
  rest.fallback(torch::CppFunction::makeFromBoxedFunction<run_on_host>());
}

}  // namespace farspan::test_gpu
