#pragma once

#include <pybind11/pybind11.h>

#include <memory>

namespace farspan {

// A Python object that any thread may let go of.
inline std::shared_ptr<pybind11::object> hold(pybind11::object object) {
  return {new pybind11::object(std::move(object)), [](pybind11::object* held) {
            if (Py_IsInitialized() == 0) return;
            const pybind11::gil_scoped_acquire gil;
            delete held;
          }};
}

// Adds what src/library offers.
void bind_library(pybind11::module_& module);

}  // namespace farspan
