#include "bindings/torch/gradient_hooks.h"

#include <array>
#include <utility>

#include "bindings/torch/steady_gradients.h"

namespace py = pybind11;

namespace hvd::torch {
namespace {

// An object, because torch.compile warns of a native function. Its type lives as long as the
// process.
struct Hook {
  PyObject head;
  PyObject* capsule;
  bool is_after;
};

PyObject* run_hook(PyObject* self, PyObject* arguments, PyObject* keywords) {
  const Hook& hook = *reinterpret_cast<Hook*>(self);
  try {
    const GradientHooks& hooks = GradientHooks::in(hook.capsule);
    if (hooks.steady != nullptr) {
      const auto steady = hooks.steady->shared_from_this();  // Python code may drop the optimizer
      if (hook.is_after ? steady->after_gradient(hooks.index)
                        : steady->before_gradient(hooks.index)) {
        return Py_NewRef(Py_None);
      }
    }
    return PyObject_Call((hook.is_after ? hooks.after : hooks.before).ptr(), arguments, keywords);
  } catch (const std::exception&) {
    py::detail::try_translate_exceptions();
    return nullptr;
  }
}

void free_hook(PyObject* self) {
  PyTypeObject* const type = Py_TYPE(self);
  Py_DECREF(reinterpret_cast<Hook*>(self)->capsule);
  type->tp_free(self);
  Py_DECREF(type);
}

PyTypeObject* make_hook_type() {
  static std::array slots{PyType_Slot{Py_tp_call, reinterpret_cast<void*>(run_hook)},
                          PyType_Slot{Py_tp_dealloc, reinterpret_cast<void*>(free_hook)},
                          PyType_Slot{}};
  static PyType_Spec spec{"hvdlib._native.GradientHook", sizeof(Hook), 0,
                          Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots.data()};
  PyObject* const type = PyType_FromSpec(&spec);
  if (type == nullptr) throw py::error_already_set();
  py::setattr(type, "__torch_unserializable__", py::bool_(true));  // or torch.save would warn of it
  return reinterpret_cast<PyTypeObject*>(type);
}

py::object new_hook(py::handle capsule, bool is_after) {
  static PyTypeObject* const type = make_hook_type();
  Hook* const hook = PyObject_New(Hook, type);
  if (hook == nullptr) throw py::error_already_set();
  hook->capsule = capsule.inc_ref().ptr();
  hook->is_after = is_after;
  return py::reinterpret_steal<py::object>(&hook->head);
}

}  // namespace

std::tuple<py::capsule, py::object, py::object> GradientHooks::make(py::object before,
                                                                    py::object after) {
  const py::capsule capsule(
      new GradientHooks{.before = std::move(before), .after = std::move(after)},
      [](void* hooks) { delete static_cast<GradientHooks*>(hooks); });
  return {capsule, new_hook(capsule, false), new_hook(capsule, true)};
}

GradientHooks& GradientHooks::in(py::handle capsule) {
  void* const hooks = PyCapsule_GetPointer(capsule.ptr(), nullptr);
  if (hooks == nullptr) throw py::error_already_set();
  return *static_cast<GradientHooks*>(hooks);
}

}  // namespace hvd::torch
