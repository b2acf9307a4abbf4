#include "bindings/torch/tensor_calls.h"

#include "bindings/python/calls.h"

namespace py = pybind11;

namespace hvd::torch {
namespace {

struct Api : Internals {
  py::object grad = interned("grad");
  py::object requires_grad = interned("requires_grad");
  py::object layout = interned("layout");
  py::object clone = interned("clone");
  py::object data_ptr = interned("data_ptr");
  py::object untyped_storage = interned("untyped_storage");
  py::object resizable = interned("resizable");
  py::object use_count = interned("_use_count");
  py::object version = interned("_version");
  py::object identity = interned("_cdata");
};

Api& api() {
  // Never destroyed, because the interpreter is gone by then.
  static auto* const instance = new Api;
  return *instance;
}

py::object get(py::handle object, py::handle attribute) {
  return owned(PyObject_GetAttr(object.ptr(), attribute.ptr()));
}

py::object call_method(py::handle object, py::handle method) {
  return owned(PyObject_CallMethodNoArgs(object.ptr(), method.ptr()));
}

uint64_t number(py::handle value) { return value.cast<uint64_t>(); }

}  // namespace

void set_internals(Internals given) { static_cast<Internals&>(api()) = std::move(given); }

py::object grad_of(py::handle parameter) { return get(parameter, api().grad); }

void set_grad(py::handle parameter, py::handle gradient) {
  py::setattr(parameter, api().grad, gradient);
}

bool is_bare(py::handle tensor) {
  return py::type::handle_of(tensor).is(api().tensor_type) &&
         get(tensor, api().requires_grad).ptr() == Py_False;
}

bool is_strided(py::handle tensor) { return get(tensor, api().layout).is(api().strided); }

// Borrowed memory cannot be resized. The tensor is one user of the storage, and `storage` the
// other.
bool owns_memory(py::handle tensor) {
  const py::object storage = call_method(tensor, api().untyped_storage);
  return call_method(storage, api().resizable).ptr() == Py_True &&
         number(call_on(api().storage_use_count, get(storage, api().identity))) == 2;
}

py::object unshared(py::object tensor) {
  const bool is_sole = tensor.ref_count() == 1 &&
                       number(call_method(tensor, api().use_count)) == 1 && owns_memory(tensor);
  return is_sole ? std::move(tensor) : call_method(tensor, api().clone);
}

Version version_of(py::handle tensor) {
  const uint64_t identity = number(get(tensor, api().identity));
  try {
    return {number(get(tensor, api().version)), identity};
  } catch (const py::error_already_set& error) {
    if (!error.matches(PyExc_RuntimeError)) throw;
    return {0, identity};  // An inference tensor counts no writes.
  }
}

uint64_t mark_copy_on_write(py::handle tensor) {
  try {
    call_on(api().lazy_clone, tensor);
  } catch (const py::error_already_set& error) {
    if (!error.matches(PyExc_RuntimeError)) throw;
    return 0;  // It lies in shared memory, or has an allocator of its own.
  }
  return number(call_on(api().storage_address, tensor));
}

bool is_marked(py::handle tensor, uint64_t memory) {
  return is_strided(tensor) && number(call_on(api().storage_address, tensor)) == memory &&
         call_on(api().is_copy_on_write, tensor).ptr() == Py_True;
}

void remove_mark(py::handle tensor) {
  if (is_strided(tensor)) call_method(tensor, api().data_ptr);
}

}  // namespace hvd::torch
