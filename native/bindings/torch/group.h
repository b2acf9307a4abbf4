#pragma once

#include <pybind11/pybind11.h>

namespace hvd::torch {

// Group and GroupWork: the native half of a torch.distributed process group.
void bind_group(pybind11::module_& module);

}  // namespace hvd::torch
