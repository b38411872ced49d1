#include "hosted.h"

#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include "adapt.h"
#include "models/native/cpu_attention.h"
#include "ops/linear.h"

namespace farspan {
namespace {

namespace py = pybind11;

template <typename Value>
void read(const py::handle& object, const char* name, Value& value) {
  value = object.attr(name).cast<Value>();
}

// A Python function for the engine to keep. What it raises passes through the engine as it is.
template <typename... Arguments>
auto tensor_function(const py::object& function) {
  return [held = hold(function)](const Arguments&... arguments) {
    const py::gil_scoped_acquire gil;
    return (*held)(arguments...).template cast<Tensors>();
  };
}

// Runs a model, which calls back into the engine. What the engine throws there comes out as it is,
// since the kind of a failure decides whether the run saves or reconnects.
class Reentry {
 public:
  template <typename Call>
  auto into_engine(const Call& call) {
    try {
      const py::gil_scoped_release no_gil;
      return call();
    } catch (const py::error_already_set&) {
      throw;
    } catch (...) {
      failure_ = std::current_exception();
      throw;
    }
  }

  template <typename Call>
  auto into_python(const Call& call) {
    const py::gil_scoped_acquire gil;
    try {
      return call();
    } catch (const py::error_already_set& error) {
      if (failure_) std::rethrow_exception(failure_);
      const auto text = py::str(error.value()).cast<std::string>();
      TORCH_CHECK_WITH(OutOfMemoryError,
                       !error.matches(py::module_::import("torch").attr("OutOfMemoryError")), text);
      throw Error("transformers failed to run the model: {}", error.what());
    }
  }

 private:
  std::exception_ptr failure_;
};

py::tuple as_tuple(const Chunk& chunk) {
  const auto [start, length] = chunk.layers;
  return py::make_tuple(start, start + length, chunk.starts_model, chunk.ends_model);
}

class PythonRunner final : public HostedRunner {
 public:
  explicit PythonRunner(const py::object& runner) : runner_(hold(runner)) {
    for (const py::handle tensor : runner.attr("hop_tensors")()) {
      const auto [features, dtype, is_exact] =
          tensor.cast<std::tuple<int64_t, at::ScalarType, bool>>();
      hop_.push_back({features, dtype, is_exact});
    }
  }

  std::vector<HopTensor> hop_tensors() const override { return hop_; }

  Tensors forward(const Request& request, const RunUnit& run_unit) override {
    Reentry reentry;
    const auto run = [&](int unit, const Tensors& inputs, const py::object& function) {
      const UnitFunction held = tensor_function<Tensors, Tensors>(function);
      return reentry.into_engine([&] { return run_unit(unit, inputs, held); });
    };
    return reentry.into_python([&] {
      return runner_
          ->attr("forward")(py::cpp_function(run), as_tuple(request.chunk), request.lengths,
                            request.inputs, request.seed, request.images)
          .cast<Tensors>();
    });
  }

  void generate(const std::vector<Tensors>& values_by_unit, const at::Tensor& prompt,
                const NamedTensors& images, int64_t most, const TokenChooser& choose) override {
    Reentry reentry;
    const auto next = [&](const at::Tensor& logits) {
      return reentry.into_engine([&] { return choose(logits); });
    };
    reentry.into_python([&] {
      runner_->attr("generate")(values_by_unit, prompt, images, most, py::cpp_function(next));
    });
  }

 private:
  std::shared_ptr<py::object> runner_;
  std::vector<HopTensor> hop_;
};

ModelFacts read_facts(const py::handle& given) {
  ModelFacts facts;
  read(given, "library_version", facts.library_version);
  read(given, "vocab_size", facts.vocab_size);
  read(given, "hidden_size", facts.hidden_size);
  read(given, "num_layers", facts.num_layers);
  read(given, "max_positions", facts.max_positions);
  read(given, "limits_positions", facts.limits_positions);
  read(given, "heads", facts.widths.heads);
  read(given, "queries", facts.widths.queries);
  read(given, "keys", facts.widths.keys);
  read(given, "mlp", facts.widths.mlp);
  read(given, "sees_images", facts.sees_images);
  read(given, "has_dropout", facts.drops_by_micro_batch);
  read(given, "embedding", facts.embedding);
  read(given, "head", facts.head);
  read(given, "tied", facts.tied);
  read(given, "layers", facts.layers);
  read(given, "linears", facts.linears);
  read(given, "transposed", facts.transposed);
  read(given, "stored_names", facts.stored_names);
  read(given, "warnings", facts.warnings);
  return facts;
}

class PythonModel final : public HostedModel {
 public:
  explicit PythonModel(const py::object& model) : model_(hold(model)) {}

  HostedDescription describe() const override {
    return in_python<InputError>([&] {
      const py::object given = model_->attr("description");
      HostedDescription description{read_facts(given)};
      read(given, "names", description.names);
      read(given, "has_plain_head", description.has_plain_head);
      for (const py::handle unit : given.attr("units")) {
        std::vector<HostedParameter>& parameters = description.units.emplace_back();
        for (const py::handle parameter : unit) {
          read(parameter, "pieces", parameters.emplace_back().pieces);
          read(parameter, "keeps_fp32", parameters.back().keeps_fp32);
        }
      }
      return description;
    });
  }

  void check(const Division& division, const NamedTensors& example) const override {
    in_python<InputError>([&] {
      py::list chunks;
      for (const Chunk& chunk : division.chunks) chunks.append(as_tuple(chunk));
      model_->attr("check")(chunks, division.crosses_sites, division.recompute, example);
    });
  }

  at::Tensor draw(const std::string& tensor, uint64_t seed) const override {
    return in_python<Error>([&] { return model_->attr("draw")(tensor, seed).cast<at::Tensor>(); });
  }

  std::unique_ptr<HostedRunner> open(const HostedRunner::Spec& spec) const override {
    return in_python<InputError>([&] {
      return std::make_unique<PythonRunner>(
          model_->attr("open")(spec.options.dtype().toScalarType(), spec.options.device(),
                               spec.adapted, spec.lora_scale, spec.lora_dropout, spec.is_split));
    });
  }

 private:
  std::shared_ptr<py::object> model_;
};

// For each sample its length, its text, and the paths of its images.
py::tuple as_tuple(const ImageBatch& batch) {
  py::list samples;
  for (size_t i = 0; i < batch.lengths.size(); ++i) {
    const SampleImages own = batch.samples[i].value_or(SampleImages());
    samples.append(py::make_tuple(batch.lengths[i], own.text, py::tuple(as_bytes(own.paths()))));
  }
  return {samples};
}

}  // namespace

std::shared_ptr<const HostedModel> adapt_model(const py::object& model) {
  return std::make_shared<PythonModel>(model);
}

ImageLoader adapt_image_loader(const py::object& loader) {
  const auto prefetch = [held = hold(loader)](const std::vector<ImageBatch>& batches) {
    in_python<Error>([&] {
      py::list list;
      for (const ImageBatch& batch : batches) list.append(as_tuple(batch));
      held->attr("prefetch")(list);
    });
  };
  const auto load = [held = hold(loader)](const ImageBatch& batch) {
    return in_python<InputError>(
        [&] { return held->attr("load")(as_tuple(batch)).cast<NamedTensors>(); });
  };
  return {prefetch, load};
}

void bind_hosted_support(py::module_& module) {
  const py::call_guard<py::gil_scoped_release> without_gil;
  module.def("linear", &native_linear, without_gil);
  module.def(
      "attend",
      [](const at::Tensor& queries, const at::Tensor& keys, const at::Tensor& values,
         const std::vector<int64_t>& lengths) {
        return attend_on_cpu(queries, keys, values, lengths, /*window=*/0);
      },
      without_gil);
  module.def("recomputed", [](const Tensors& inputs, const py::object& function) {
    const TensorFunction held = tensor_function<Tensors>(function);
    const py::gil_scoped_release no_gil;
    return recomputed(inputs, held);
  });
}

}  // namespace farspan
