#pragma once

#include <pybind11/pybind11.h>

#include <memory>
#include <vector>

#include "bindings/python/tensors.h"
#include "engine/operations/operation.h"

namespace hvd {

// A collective as the Python core states it. The core has checked what depends on the process set.
struct Call {
  SetKey set;
  size_t members;
  Kind kind;
  pybind11::handle name;
  pybind11::list inputs;
  pybind11::list outputs;  // one for each input, or none for the kinds that gather
  // (op, prescale, postscale[, Role]) to reduce, the root to broadcast, or the splits for alltoall.
  pybind11::handle detail;
  // None, or by index the layouts of the tensors that are written in place through a copy.
  pybind11::handle originals;
};

// Where the call's tensors lie, if that is a GPU. Throws std::invalid_argument if they differ.
std::optional<GpuLocation> gpu_location_of(const Call& call);

// Throws std::invalid_argument or a TypeError for a call that has no meaning.
std::shared_ptr<Operation> make_operation(const Call& call);

}  // namespace hvd
