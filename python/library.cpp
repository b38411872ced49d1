#include "library.h"

#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>
#include <torch/csrc/utils/pybind.h>

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "adapt.h"
#include "base/error.h"
#include "frontends/module/layers.h"
#include "frontends/module/saving.h"
#include "ops/cpu/panels.h"
#include "ops/kernel_check.h"

namespace farspan {
namespace {

namespace py = pybind11;
using NoGil = py::call_guard<py::gil_scoped_release>;
using Optional = std::optional<at::Tensor>;
using CommunicatorPointer = std::shared_ptr<Communicator>;

// A Python function for any thread. What it raises becomes an Error.
template <typename Result, typename... Arguments>
std::function<Result(Arguments...)> callable(py::object function) {
  return [held = hold(std::move(function))](Arguments... arguments) {
    const py::gil_scoped_acquire gil;
    try {
      return (*held)(arguments...).template cast<Result>();
    } catch (const py::error_already_set& error) {
      throw Error("{}", error.what());
    }
  };
}

Communicator::Backend backend_of(py::handle backend) {
  return Communicator::Backend::reclaim_copy(backend.cast<c10d::Backend*>());
}

void bind_checks(py::module_& module) {
  module.def("is_nccl", [](py::handle backend) {
    return Group(backend_of(backend), {{}}, RankContext()).is_nccl_backed();
  });
  module.def("has_bf16_instructions", kernel::has_bf16_instructions);
  module.def("why_no_kernels", [](c10::Device device) { return Kernels::on(device).why_plain(); });
  module.def("check_kernels", check_kernels, NoGil());
}

void bind_communicator(py::module_& module) {
  py::class_<Communicator, CommunicatorPointer>(module, "Communicator")
      .def(py::init([](py::handle backend, c10::Device device, py::handle host_backend) {
        if (backend.is_none()) return std::make_shared<Communicator>(device);
        const Communicator::Backend held = backend_of(backend);
        const Communicator::Backend host = backend_of(host_backend);
        const py::gil_scoped_release no_gil;
        return std::make_shared<Communicator>(held, device, host);
      }))
      .def(
          "all_reduce",
          [](const Communicator& communicator, const at::Tensor& values, const std::string& wire) {
            communicator.all_reduce(values, wire_for(wire, TensorKind::kGradients));
          },
          NoGil())
      .def(
          "all_gather",
          [](const Communicator& communicator, const at::Tensor& rows, const std::string& wire) {
            return communicator.all_gather(rows, wire_for(wire, TensorKind::kWeights));
          },
          NoGil())
      .def(
          "reduce_scatter",
          [](const Communicator& communicator, const at::Tensor& values, const std::string& wire) {
            return communicator.reduce_scatter(values, wire_for(wire, TensorKind::kGradients));
          },
          NoGil())
      .def("start_fp8_mean",
           [](const Communicator& communicator, Tensors gradients, py::object done) {
             communicator.start_mean(std::move(gradients), Wire::kFp8,
                                     callable<void, const std::string&>(std::move(done)));
           })
      .def("refuse_together", &Communicator::refuse_together, NoGil())
      .def("own_part", own_part, NoGil())
      .def("sum_gradients_of", sum_gradients_over);
}

void bind_layers(py::module_& module) {
  py::class_<Sequence>(module, "Sequence")
      .def(py::init(
          [](CommunicatorPointer communicator, int64_t dimension, const std::string& wire) {
            return Sequence{std::move(communicator), dimension,
                            wire_for(wire, TensorKind::kActivations)};
          }))
      .def("scatter", &Sequence::scatter, NoGil())
      .def("gather", &Sequence::gather, NoGil())
      .def("all_gather", &Sequence::all_gather, NoGil())
      .def("reduce_scatter", &Sequence::reduce_scatter, NoGil())
      .def(
          "column_linear",
          [](const Sequence& sequence, const at::Tensor& shard, const at::Tensor& weight,
             const Optional& bias, std::optional<int64_t> length) {
            return sequence.column_linear(shard, weight, bias.value_or(at::Tensor()), length);
          },
          NoGil())
      .def(
          "row_linear",
          [](const Sequence& sequence, const at::Tensor& input, const at::Tensor& weight,
             const Optional& bias) {
            return sequence.row_linear(input, weight, bias.value_or(at::Tensor()));
          },
          NoGil());
  module.def(
      "clip",
      [](const std::vector<std::pair<at::Tensor, bool>>& parameters, double limit, double p,
         const Communicator* tensor) {
        std::vector<ClippedTensor> all;
        all.reserve(parameters.size());
        for (const auto& [values, split] : parameters) all.push_back({values, false, split});
        return clip_gradients(all, limit, p, nullptr, tensor);
      },
      NoGil());
}

using WeightRow = std::tuple<std::string, int, at::Tensor, at::Tensor, std::optional<int64_t>>;

std::shared_ptr<ShardedModuleState> wrap(const std::vector<std::string>& units,
                                         const std::vector<WeightRow>& rows, int zero,
                                         std::string wire, CommunicatorPointer replicas,
                                         CommunicatorPointer tensor, py::object on_unshard,
                                         py::object buffers, py::object on_gradients,
                                         py::object initial_value) {
  ShardedModuleState::Settings settings{zero,
                                        std::move(wire),
                                        std::move(replicas),
                                        std::move(tensor),
                                        callable<void, int, bool>(std::move(on_unshard)),
                                        callable<Tensors>(std::move(buffers)),
                                        callable<void>(std::move(on_gradients))};
  if (!initial_value.is_none()) {
    settings.initial_value = [held = hold(std::move(initial_value))](size_t weight) {
      return in_python<InputError>([&] { return (*held)(weight).cast<at::Tensor>(); });
    };
  }
  std::vector<ShardedModuleState::Weight> weights;
  weights.reserve(rows.size());
  for (const auto& [name, unit, leaf, shard, split] : rows)
    weights.push_back({name, unit, leaf, shard, split});
  const py::gil_scoped_release no_gil;
  return ShardedModuleState::make(units, std::move(weights), std::move(settings));
}

void bind_module_state(py::module_& module) {
  [[maybe_unused]] const py::class_<UnitCall, std::shared_ptr<UnitCall>> call(module, "Call");
  py::class_<ShardedModuleState, std::shared_ptr<ShardedModuleState>>(module, "ShardedModuleState")
      .def(py::init(&wrap))
      .def("open", &ShardedModuleState::open, NoGil())
      .def("close", &ShardedModuleState::close, NoGil())
      .def("set_sync", &ShardedModuleState::set_sync)
      .def("clip", &ShardedModuleState::clip, NoGil())
      .def("wait_for_weights", &ShardedModuleState::wait_for_weights, NoGil())
      .def("is_sharded", &ShardedModuleState::is_sharded)
      .def("shard_of", &ShardedModuleState::shard_of)
      .def("whole", whole_weight, NoGil())
      .def("whole_values", whole_values, NoGil())
      .def(
          "save",
          [](ShardedModuleState& model, const fs::path& folder,
             decltype(Extras::optimizer_state) optimizer_state, std::string notes) {
            save_module(model, folder, {std::move(optimizer_state), std::move(notes)});
          },
          NoGil())
      .def("load", [](ShardedModuleState& model, const fs::path& folder) {
        const Extras extras = [&] {
          const py::gil_scoped_release no_gil;
          return load_module(model, folder);
        }();
        return std::pair(extras.optimizer_state, py::bytes(extras.notes));
      });
}

}  // namespace

void bind_library(py::module_& module) {
  py::register_local_exception_translator([](std::exception_ptr thrown) {
    try {
      std::rethrow_exception(std::move(thrown));
    } catch (const InputError& error) {
      PyErr_SetString(PyExc_ValueError, error.what());
    } catch (const c10::Error& error) {
      PyErr_SetString(PyExc_RuntimeError, error.what_without_backtrace());
    }
  });
  bind_checks(module);
  bind_communicator(module);
  bind_layers(module);
  bind_module_state(module);
}

}  // namespace farspan
