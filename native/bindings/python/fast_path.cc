#include "bindings/python/fast_path.h"

#include <pybind11/numpy.h>
#include <structmember.h>

#include <array>
#include <utility>

#include "bindings/python/call.h"
#include "bindings/python/call_site.h"
#include "bindings/python/session.h"
#include "bindings/python/text.h"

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
  PyObject* runtime;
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
  PyObject* binding = PyUnicode_InternFromString("_binding");
  PyObject* route = PyUnicode_InternFromString("route");
  PyObject* observer = PyUnicode_InternFromString("observer");
};

const Names& names() {
  static const Names interned;
  return interned;
}

// Empty unless the set is registered and includes this rank.
py::object route_of(PyObject* process_set) {
  const auto binding =
      py::reinterpret_steal<py::object>(PyObject_GetAttr(process_set, names().binding));
  auto route = py::reinterpret_steal<py::object>(
      binding && !binding.is_none() ? PyObject_GetAttr(binding.ptr(), names().route) : nullptr);
  if (!route) PyErr_Clear();
  return route && PyCapsule_CheckExact(route.ptr()) ? route : py::object();
}

Py_ssize_t positionals(const FastPath& self) { return self.kind == Kind::kBroadcast ? 2 : 1; }

// Returns the process set, or null for a keyword or a value that needs the general path.
PyObject* read_keywords(const FastPath& self, PyObject* const* values, PyObject* keywords,
                        Operation& operation) {
  PyObject* process_set = self.default_set;
  const bool reduces = self.kind == Kind::kAllreduce || self.kind == Kind::kReducescatter;
  if (reduces) operation.signature.op = ReduceOp::kAverage;
  for (Py_ssize_t index = 0; keywords != nullptr && index < PyTuple_GET_SIZE(keywords); ++index) {
    PyObject* const keyword = PyTuple_GET_ITEM(keywords, index);
    PyObject* const value = values[index];
    const bool is_op = reduces && keyword == names().op;
    if (keyword == names().process_set) {
      process_set = value;
    } else if (is_op && PyLong_CheckExact(value)) {
      int overflow = 0;
      const long op = PyLong_AsLongAndOverflow(value, &overflow);
      if (op < 0 || op > static_cast<long>(ReduceOp::kProduct)) return nullptr;
      operation.signature.op = static_cast<ReduceOp>(op);
    } else if (keyword == names().name && PyUnicode_CheckExact(value)) {
      constexpr Py_ssize_t kSurelyShortEnough = 4096;
      const Py_ssize_t length = PyUnicode_GET_LENGTH(value);
      if (length == 0 || length > kSurelyShortEnough) return nullptr;
      operation.name = encode_text(value);
    } else if (value != Py_None || (!is_op && keyword != names().name)) {
      return nullptr;
    }
  }
  return operation.signature.op == ReduceOp::kAdasum ? nullptr : process_set;
}

// Sets what only this kind of operation has. Returns false for a call that needs the general path.
bool complete(Operation& operation, const Route& route, PyObject* const* arguments) {
  Signature& signature = operation.signature;
  TensorType& type = signature.tensors.front();
  const auto members = static_cast<int64_t>(route.members);
  if (signature.kind == Kind::kReducescatter &&
      (type.shape.empty() || type.shape.front() % members != 0)) {
    return false;
  }
  if (signature.kind == Kind::kAllreduce || signature.kind == Kind::kReducescatter) {
    return why_undefined(signature.reduction(type.dtype, route.members)).empty();
  }
  if (signature.kind == Kind::kBroadcast) {
    // Only the global set's ranks are known here.
    if (route.set != 0 || !PyLong_CheckExact(arguments[1])) return false;
    int overflow = 0;
    const long root = PyLong_AsLongAndOverflow(arguments[1], &overflow);
    signature.root = static_cast<int32_t>(root);
    return root >= 0 && root < members;
  }
  if (type.shape.empty()) return false;
  const int64_t rows = std::exchange(type.shape.front(), TensorType::kAnyRows);
  const int64_t parts = signature.kind == Kind::kAlltoall ? members : 1;
  operation.row_counts.assign(static_cast<size_t>(parts), rows / parts);
  return rows % parts == 0;
}

// Empty if the call needs the general path.
py::object try_call(const FastPath& self, PyObject* const* arguments, PyObject* keywords) {
  const py::handle tensor = arguments[0];
  auto operation = std::make_shared<Operation>();
  Signature& signature = operation->signature;
  signature.kind = self.kind;
  PyObject* const process_set =
      read_keywords(self, arguments + positionals(self), keywords, *operation);
  if (process_set == nullptr || !(self.of_capsules ? is_capsule(tensor) : is_plain_array(tensor))) {
    return {};
  }
  const py::object capsule = route_of(process_set);
  if (!capsule) return {};
  const Route& route = *static_cast<Route*>(PyCapsule_GetPointer(capsule.ptr(), nullptr));
  TensorType& type = signature.tensors.emplace_back();
  std::byte* const data = view_tensor(tensor, type);
  if (!complete(*operation, route, arguments)) return {};

  auto result = py::reinterpret_borrow<py::object>(tensor);
  try {
    if (!self.in_place && !signature.has_row_counts()) {
      std::vector<int64_t> shape = type.shape;
      if (self.kind == Kind::kReducescatter) shape.front() /= static_cast<int64_t>(route.members);
      result = py::array(py::reinterpret_borrow<py::array>(tensor).dtype(), std::move(shape));
    }
  } catch (const py::error_already_set&) {
    return {};  // the general path records a call that it has to refuse
  }
  Buffer& buffer = operation->buffers.emplace_back(Buffer{.in = data, .out = nullptr});
  if (!signature.has_row_counts()) buffer.out = self.in_place ? data : data_of(result);
  operation->set = route.set;
  locate(*operation, route.members);
  const auto observer =
      py::reinterpret_borrow<py::object>(PyDict_GetItem(self.runtime, names().observer));
  if (observer && !observer.is_none()) observer("submit");
  route.session->run(operation);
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

py::object make_fast_path(py::object general, uint8_t kind, bool in_place, bool of_capsules,
                          py::dict runtime, py::object default_set) {
  PyObject* const type = fast_path_type();
  PyObject* const object =
      type == nullptr ? nullptr : PyType_GenericAlloc(reinterpret_cast<PyTypeObject*>(type), 0);
  if (object == nullptr) throw py::error_already_set();
  FastPath& self = *reinterpret_cast<FastPath*>(object);
  self.call = call_fast_path;
  self.general = general.release().ptr();
  self.runtime = runtime.release().ptr();
  self.default_set = default_set.release().ptr();
  self.kind = static_cast<Kind>(kind);
  self.in_place = in_place;
  self.of_capsules = of_capsules;
  return py::reinterpret_borrow<py::object>(object);
}

}  // namespace hvd
