#pragma once

#include <pybind11/pybind11.h>

#include <memory>

#include "algorithms/collective.h"
#include "bindings/python/plain_tensors.h"

namespace hvd {

// A callable for a collective or a message with one plain tensor, which blocks or returns a handle.
// Up to some 100 KiB, the Python core would take as long as the exchange itself. It passes every
// other call, valid or not, to `general`.
//
// `parameters` has the name and the default of each of general's parameters. The first
// `positionals` of them may be given by position.
pybind11::object make_fast_path(pybind11::object general, Kind kind, bool in_place, bool blocks,
                                std::shared_ptr<PlainTensors> library,
                                const pybind11::dict& parameters, size_t positionals);

}  // namespace hvd
