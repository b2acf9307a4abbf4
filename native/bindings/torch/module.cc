#include "bindings/torch/module.h"

#include <pybind11/stl.h>

#include "bindings/torch/gradient_hooks.h"
#include "bindings/torch/group.h"
#include "bindings/torch/steady_gradients.h"

namespace py = pybind11;

namespace hvd::torch {
namespace {

// A cycle also passes through Python's half of it, which the collector can clear.
void make_collectable(PyHeapTypeObject* heap_type) {
  heap_type->ht_type.tp_flags |= Py_TPFLAGS_HAVE_GC;
  heap_type->ht_type.tp_traverse = [](PyObject* self, visitproc visit, void* arg) {
    Py_VISIT(Py_TYPE(self));
    if (!py::detail::is_holder_constructed(self)) return 0;
    return py::handle(self).cast<const SteadyGradients&>().traverse(visit, arg);
  };
}

}  // namespace

void bind(py::module_& module) {
  module.def("set_torch_internals", [](const py::kwargs& torch) {
    set_internals({.tensor_type = torch["tensor_type"],
                   .strided = torch["strided"],
                   .lazy_clone = torch["lazy_clone"],
                   .is_copy_on_write = torch["is_copy_on_write"],
                   .storage_address = torch["storage_address"],
                   .storage_use_count = torch["storage_use_count"]});
  });
  bind_group(module);
  module.def("owns_memory", &owns_memory);
  module.def("gradient_hooks", &GradientHooks::make);

  py::class_<ChangeDetector>(module, "ChangeDetector")
      .def(py::init<py::handle, bool>())
      .def_readwrite("checksum", &ChangeDetector::checksum)
      .def_property_readonly("needs_checksum", &ChangeDetector::needs_checksum)
      .def("reset", &ChangeDetector::reset)
      .def("is_unchanged", &ChangeDetector::is_unchanged)
      .def("was_overwritten", &ChangeDetector::was_overwritten)
      .def("has_changed", &ChangeDetector::has_changed);

  py::class_<SteadyGradients, std::shared_ptr<SteadyGradients>>(
      module, "SteadyGradients", py::custom_type_setup(make_collectable))
      .def(py::init<std::shared_ptr<PlainTensors>, py::object, py::tuple, size_t>())
      .def("add_gradient", &SteadyGradients::add_gradient)
      .def("add_bucket", &SteadyGradients::add_bucket)
      .def("take_over", &SteadyGradients::take_over)
      .def("hand_back", &SteadyGradients::hand_back)
      .def("begin_window", &SteadyGradients::begin_window)
      .def("is_in_window", &SteadyGradients::is_in_window)
      .def("is_complete", &SteadyGradients::is_complete)
      .def("launch", &SteadyGradients::launch)
      .def("deliver", &SteadyGradients::deliver)
      .def("digest_changes", &SteadyGradients::digest_changes)
      .def("note_step", &SteadyGradients::note_step)
      .def("clear", &SteadyGradients::clear)
      .def("observe", &SteadyGradients::observe);
}

}  // namespace hvd::torch
