#pragma once

#include <pybind11/pybind11.h>

// Calls into Python for hot paths, where pybind11's would build a tuple or a string each time.
namespace hvd {

// Takes over a new reference, or raises the error that null stands for.
inline pybind11::object owned(PyObject* result) {
  if (result == nullptr) throw pybind11::error_already_set();
  return pybind11::reinterpret_steal<pybind11::object>(result);
}

inline pybind11::object interned(const char* text) {
  return owned(PyUnicode_InternFromString(text));
}

inline pybind11::object call_on(pybind11::handle function, pybind11::handle argument) {
  return owned(PyObject_CallOneArg(function.ptr(), argument.ptr()));
}

}  // namespace hvd
