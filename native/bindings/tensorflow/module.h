#pragma once

#include <pybind11/pybind11.h>

namespace hvd::tf {

void bind(pybind11::module_& module);

}  // namespace hvd::tf
