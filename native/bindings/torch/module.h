#pragma once

#include <pybind11/pybind11.h>

namespace hvd::torch {

void bind(pybind11::module_& module);

}  // namespace hvd::torch
