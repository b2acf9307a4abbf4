#pragma once

#include <pybind11/pybind11.h>

#include <string>

#include "engine/operations/request.h"

// All need the GIL.

namespace hvd {

// The innermost Python line that is not in a library folder. Cheap once that line has been seen.
CallSite call_site();
// Sets the request's site and, if it is unnamed and has peers to be compared with, its stack.
void locate(Request& request, size_t members);
// describe(frames) gets the program's frames of each new stack. See hvdlib._core.call_stacks.
void set_stack_describer(pybind11::object describe);
void add_library_folder(const std::string& folder);

}  // namespace hvd
