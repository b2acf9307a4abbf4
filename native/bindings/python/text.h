#pragma once

#include <pybind11/pybind11.h>

#include <string>

// Python strings as UTF-8, lone surrogates included, so that distinct names stay distinct.

namespace hvd {

inline std::string encode_text(pybind11::handle text) {
  Py_ssize_t size = 0;
  if (const char* const utf8 = PyUnicode_AsUTF8AndSize(text.ptr(), &size)) {
    return {utf8, static_cast<size_t>(size)};
  }
  PyErr_Clear();
  return pybind11::bytes(text.attr("encode")("utf-8", "surrogatepass"));
}

// For messages, which must be printable.
inline pybind11::str decode_text(const std::string& text) {
  PyObject* const decoded =
      PyUnicode_DecodeUTF8(text.data(), static_cast<Py_ssize_t>(text.size()), "backslashreplace");
  if (decoded == nullptr) throw pybind11::error_already_set();
  return pybind11::reinterpret_steal<pybind11::str>(decoded);
}

}  // namespace hvd
