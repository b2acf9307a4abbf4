#include "bindings/python/fast_path.h"

#include <pybind11/numpy.h>
#include <structmember.h>

#include <array>
#include <utility>

#include "bindings/python/call.h"
#include "bindings/python/call_site.h"
#include "bindings/python/session.h"

namespace py = pybind11;

namespace hvd {
namespace {

// It lives as long as the process, like the function that it stands for.
struct FastPath {
  PyObject head;
  vectorcallfunc call;
  PyObject* attributes;
  PyObject* weak_references;
  PyObject* general;
  PyObject* default_set;
  Kind kind;
  bool in_place;
  bool of_capsules;
};

// Interned, as the keywords of a call are.
struct Names {
  PyObject* op = PyUnicode_InternFromString("op");
  PyObject* name = PyUnicode_InternFromString("name");
  PyObject* process_set = PyUnicode_InternFromString("process_set");
  PyObject* native_set = PyUnicode_InternFromString("_native_set");
};

const Names& names() {
  static const Names interned;
  return interned;
}

// The capsule of a BoundSet. Empty unless the set is registered and includes this rank.
py::object native_set_of(PyObject* process_set) {
  auto set = py::reinterpret_steal<py::object>(PyObject_GetAttr(process_set, names().native_set));
  if (!set) PyErr_Clear();
  return set && PyCapsule_CheckExact(set.ptr()) ? set : py::object();
}

Py_ssize_t positionals(const FastPath& self) { return self.kind == Kind::kBroadcast ? 2 : 1; }

// Returns the process set, or null for a keyword that needs the general path.
PyObject* read_keywords(const FastPath& self, PyObject* const* values, PyObject* keywords,
                        PythonArguments& given) {
  PyObject* process_set = self.default_set;
  for (Py_ssize_t index = 0; keywords != nullptr && index < PyTuple_GET_SIZE(keywords); ++index) {
    PyObject* const keyword = PyTuple_GET_ITEM(keywords, index);
    if (keyword == names().process_set) {
      process_set = values[index];
    } else if (keyword == names().op && reduces(self.kind)) {
      given.op = values[index];
    } else if (keyword == names().name) {
      given.name = values[index];
    } else {
      return nullptr;
    }
  }
  return process_set;
}

// The tensor itself, unless the result needs a new array before the ranks have matched.
py::object output_for(const FastPath& self, py::handle tensor, const Signature& signature,
                      const ProcessSetInfo& set) {
  if (self.in_place || signature.has_row_counts())
    return py::reinterpret_borrow<py::object>(tensor);
  const std::vector<int64_t>& shape = signature.tensors.front().shape;
  return py::array(py::reinterpret_borrow<py::array>(tensor).dtype(),
                   self.kind == Kind::kReducescatter ? scattered_shape(shape, set) : shape);
}

// Empty if the call needs the general path.
py::object try_call(const FastPath& self, PyObject* const* arguments, PyObject* keywords) {
  const py::handle tensor = arguments[0];
  PythonArguments given;
  if (self.kind == Kind::kBroadcast) given.root = arguments[1];
  PyObject* const process_set = read_keywords(self, arguments + positionals(self), keywords, given);
  if (process_set == nullptr || !(self.of_capsules ? is_capsule(tensor) : is_plain_array(tensor))) {
    return {};
  }
  const py::object capsule = native_set_of(process_set);
  if (!capsule) return {};
  const BoundSet& set = BoundSet::in(capsule);

  auto operation = std::make_shared<Operation>();
  Signature& signature = operation->signature;
  signature.kind = self.kind;
  std::byte* const data = view_tensor(tensor, signature.tensors.emplace_back());
  py::object result;
  try {
    read_arguments(*operation, set.info, given);
    result = output_for(self, tensor, signature, set.info);
  } catch (const std::exception&) {
    return {};  // the general path comes to the same error, and records the rejected call
  }
  Buffer& buffer = operation->buffers.emplace_back(Buffer{.in = data, .out = nullptr});
  if (!signature.has_row_counts()) buffer.out = self.in_place ? data : data_of(result);
  locate(*operation, set.info.ranks.size());
  notify_submit();
  set.session->run(operation);
  if (!signature.has_row_counts()) return result;
  return export_gathered(tensor, signature.tensors.front(), operation->gathered.front());
}

PyObject* call_fast_path(PyObject* callable, PyObject* const* arguments, size_t count,
                         PyObject* keywords) {
  const FastPath& self = *reinterpret_cast<FastPath*>(callable);
  try {
    if (PyVectorcall_NARGS(count) == positionals(self)) {
      if (py::object result = try_call(self, arguments, keywords)) return result.release().ptr();
    }
  } catch (const std::exception&) {
    py::detail::try_translate_exceptions();
    return nullptr;
  }
  return PyObject_Vectorcall(self.general, arguments, count, keywords);
}

PyObject* fast_path_type() {
  static std::array members{
      PyMemberDef{"__vectorcalloffset__", T_PYSSIZET, offsetof(FastPath, call), READONLY, nullptr},
      PyMemberDef{"__dictoffset__", T_PYSSIZET, offsetof(FastPath, attributes), READONLY, nullptr},
      PyMemberDef{"__weaklistoffset__", T_PYSSIZET, offsetof(FastPath, weak_references), READONLY,
                  nullptr},
      PyMemberDef{}};
  static std::array properties{
      PyGetSetDef{"__dict__", PyObject_GenericGetDict, nullptr, nullptr, nullptr}, PyGetSetDef{}};
  // Pickled by name, as a function is.
  static std::array methods{PyMethodDef{"__reduce__",
                                        [](PyObject* self, PyObject*) {
                                          return PyObject_GetAttrString(self, "__name__");
                                        },
                                        METH_NOARGS, nullptr},
                            PyMethodDef{}};
  static std::array slots{PyType_Slot{Py_tp_call, reinterpret_cast<void*>(PyVectorcall_Call)},
                          PyType_Slot{Py_tp_members, members.data()},
                          PyType_Slot{Py_tp_getset, properties.data()},
                          PyType_Slot{Py_tp_methods, methods.data()}, PyType_Slot{}};
  static PyType_Spec spec{
      "hvdlib._native.FastPath", sizeof(FastPath), 0,
      Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_VECTORCALL | Py_TPFLAGS_DISALLOW_INSTANTIATION,
      slots.data()};
  static PyObject* const type = PyType_FromSpec(&spec);
  return type;
}

}  // namespace

py::object make_fast_path(py::object general, Kind kind, bool in_place, bool of_capsules,
                          py::object default_set) {
  PyObject* const type = fast_path_type();
  PyObject* const object =
      type == nullptr ? nullptr : PyType_GenericAlloc(reinterpret_cast<PyTypeObject*>(type), 0);
  if (object == nullptr) throw py::error_already_set();
  FastPath& self = *reinterpret_cast<FastPath*>(object);
  self.call = call_fast_path;
  self.general = general.release().ptr();
  self.default_set = default_set.release().ptr();
  self.kind = kind;
  self.in_place = in_place;
  self.of_capsules = of_capsules;
  return py::reinterpret_borrow<py::object>(object);
}

}  // namespace hvd
