#pragma once

#include <pybind11/pybind11.h>

namespace hvd {

// A callable for the plainest blocking allreduce: one contiguous host tensor, and at most the
// keywords `op`, `name` and `process_set`. For a small tensor, the Python core would take longer
// than the exchange itself. It passes every other call, valid or not, to `general`.
//
// `runtime` is the namespace that holds `observer`. It takes NumPy arrays or else, in place,
// capsules that the caller knows to be contiguous.
pybind11::object make_shortcut(pybind11::object general, bool in_place, bool of_capsules,
                               pybind11::dict runtime, pybind11::object default_set);

}  // namespace hvd
