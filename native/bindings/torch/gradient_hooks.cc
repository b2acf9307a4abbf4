#include "bindings/torch/gradient_hooks.h"

#include <utility>

#include "bindings/torch/steady_gradients.h"

namespace py = pybind11;

namespace hvd::torch {
namespace {

template <bool (SteadyGradients::*kExpected)(size_t), py::object GradientHooks::* kOtherwise>
PyObject* run_hook(PyObject* capsule, PyObject* argument) {
  try {
    const GradientHooks& hooks = GradientHooks::in(capsule);
    // Any Python code may drop the optimizer.
    const auto steady = hooks.steady != nullptr ? hooks.steady->shared_from_this() : nullptr;
    if (steady && (*steady.*kExpected)(hooks.index)) return Py_NewRef(Py_None);
    return PyObject_CallOneArg((hooks.*kOtherwise).ptr(), argument);
  } catch (const std::exception&) {
    py::detail::try_translate_exceptions();
    return nullptr;
  }
}

py::object bind_hook(PyMethodDef& definition, py::handle capsule) {
  PyObject* const function = PyCFunction_New(&definition, capsule.ptr());
  if (function == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(function);
}

}  // namespace

std::tuple<py::capsule, py::object, py::object> GradientHooks::make(py::object before,
                                                                    py::object after) {
  static PyMethodDef before_hook{
      "before_gradient", run_hook<&SteadyGradients::before_gradient, &GradientHooks::before>,
      METH_O, nullptr};
  static PyMethodDef after_hook{"after_gradient",
                                run_hook<&SteadyGradients::after_gradient, &GradientHooks::after>,
                                METH_O, nullptr};
  const py::capsule capsule(
      new GradientHooks{.before = std::move(before), .after = std::move(after)},
      [](void* hooks) { delete static_cast<GradientHooks*>(hooks); });
  return {capsule, bind_hook(before_hook, capsule), bind_hook(after_hook, capsule)};
}

GradientHooks& GradientHooks::in(py::handle capsule) {
  void* const hooks = PyCapsule_GetPointer(capsule.ptr(), nullptr);
  if (hooks == nullptr) throw py::error_already_set();
  return *static_cast<GradientHooks*>(hooks);
}

}  // namespace hvd::torch
