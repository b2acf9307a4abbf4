#pragma once

#include <pybind11/pybind11.h>

#include "algorithms/collective.h"

namespace hvd {

// A callable for the plainest blocking call of a collective: one contiguous host tensor, a
// broadcast's root, and at most the keywords `op`, `name` and `process_set`. Up to some 100 KiB,
// the Python core would take as long as the exchange itself. It passes every other call, valid or
// not, to `general`.
//
// It takes NumPy arrays or else, in place, capsules that the caller knows to be contiguous.
pybind11::object make_fast_path(pybind11::object general, Kind kind, bool in_place,
                                bool of_capsules, pybind11::object default_set);

}  // namespace hvd
