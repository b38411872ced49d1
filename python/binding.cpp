#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include <memory>

#include "base/error.h"
#include "cli/host.h"

PYBIND11_DECLARE_HOLDER_TYPE(T, c10::intrusive_ptr<T>, true)

namespace farspan {
namespace {

namespace py = pybind11;

// Calls into Python from a thread that does not hold the GIL. An exception becomes a `Thrown`.
template <typename Thrown, typename Call>
auto in_python(const Call& call) {
  const py::gil_scoped_acquire gil;
  try {
    return call();
  } catch (const py::error_already_set& error) {
    throw Thrown("{}", py::str(error.value()).cast<std::string>());
  }
}

// The functions of the module farspan._host.
class PythonHost final : public Host {
 public:
  explicit PythonHost(py::handle module) : module_(module) {}

  int launch(int ranks, int restarts) override {
    return in_python<Error>([&] { return module_.attr("launch")(ranks, restarts).cast<int>(); });
  }

  c10::intrusive_ptr<c10d::Backend> make_backend(const c10::intrusive_ptr<c10d::Store>& store,
                                                 int rank, int size, const std::string& address,
                                                 std::chrono::seconds timeout) override {
    return in_python<TransferError>([&] {
      const py::object backend =
          module_.attr("make_backend")(store, rank, size, address, timeout.count());
      return c10::intrusive_ptr<c10d::Backend>::reclaim_copy(backend.cast<c10d::Backend*>());
    });
  }

  fs::path fetch_model(const std::string& name, const std::vector<std::string>& patterns) override {
    return in_python<InputError>(
        [&] { return module_.attr("fetch_model")(py::bytes(name), patterns).cast<std::string>(); });
  }

  decltype(Tokenizer::encode) load_tokenizer(const fs::path& file) override {
    const auto with_gil = [](py::object* object) {
      const py::gil_scoped_acquire gil;
      delete object;
    };
    const auto encode = in_python<InputError>([&] {
      return std::shared_ptr<py::object>(
          new py::object(module_.attr("load_tokenizer")(py::bytes(file.string()))), with_gil);
    });
    return [encode](const std::vector<std::string>& texts) {
      return in_python<InputError>(
          [&] { return (*encode)(texts).cast<std::vector<std::vector<int32_t>>>(); });
    };
  }

 private:
  py::handle module_;
};

}  // namespace
}  // namespace farspan

PYBIND11_MODULE(_core, module) {
  module.attr("torch_version") = FARSPAN_TORCH_VERSION;
  module.def("run_command", [](const std::vector<std::string>& arguments, pybind11::handle host) {
    farspan::PythonHost adapter(host);
    const pybind11::gil_scoped_release no_gil;
    return farspan::run_command(arguments, adapter);
  });
}
