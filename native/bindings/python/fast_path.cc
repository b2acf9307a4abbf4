#include "bindings/python/fast_path.h"

#include <structmember.h>

#include <algorithm>
#include <array>
#include <string_view>
#include <utility>

#include "bindings/python/call.h"
#include "bindings/python/call_site.h"
#include "bindings/python/calls.h"
#include "bindings/python/handles.h"
#include "bindings/python/operation_pool.h"
#include "bindings/python/session.h"

namespace py = pybind11;

namespace hvd {
namespace {

// The parameters that the fast path reads. Any other must have its default.
enum Slot : uint8_t {
  kTensor,
  kOut,
  kName,
  kOp,
  kPrescale,
  kPostscale,
  kRoot,
  kTag,
  kSet,
  kOtherSlot
};
constexpr std::array<std::string_view, kOtherSlot> kSlotNames{
    "tensor",           "out",       "name", "op",         "prescale_factor",
    "postscale_factor", "root_rank", "tag",  "process_set"};
using Slots = std::array<PyObject*, kOtherSlot>;  // null for what was left out

struct Parameter {
  py::object name;  // interned, as the keywords of a call are
  py::object default_value;
  Slot slot;
};

struct Function {
  py::object general;
  Kind kind;
  bool in_place;
  bool blocks;
  std::shared_ptr<PlainTensors> library;
  std::vector<Parameter> parameters;
  size_t positionals;
  py::object default_set;
  py::object native_set_name;
};

// It lives as long as the process, like the function that it stands for.
struct FastPath {
  PyObject head;
  vectorcallfunc call;
  PyObject* attributes;
  PyObject* weak_references;
  const Function* function;
};

// Returns false for arguments that need the general path.
bool sort_arguments(const Function& function, PyObject* const* values, size_t count,
                    PyObject* keywords, Slots& slots) {
  if (count > function.positionals) return false;
  const auto take = [&](const Parameter& parameter, PyObject* value) {
    if (parameter.slot == kOtherSlot) return value == parameter.default_value.ptr();
    slots[parameter.slot] = value;
    return true;
  };
  const Parameter* const first = function.parameters.data();
  const Parameter* const end = first + function.parameters.size();
  for (size_t index = 0; index < count; ++index) {
    if (!take(first[index], *values++)) return false;
  }
  for (Py_ssize_t index = 0; keywords != nullptr && index < PyTuple_GET_SIZE(keywords); ++index) {
    const Parameter* parameter = first + count;
    while (parameter != end && parameter->name.ptr() != PyTuple_GET_ITEM(keywords, index)) {
      ++parameter;
    }
    if (parameter == end || !take(*parameter, *values++)) return false;
  }
  if (slots[kOut] == Py_None) slots[kOut] = nullptr;
  return slots[kTensor] != nullptr;
}

// The capsule of a BoundSet. Empty unless the set is registered and includes this rank.
py::object native_set_of(const Function& function, PyObject* process_set) {
  auto set = py::reinterpret_steal<py::object>(
      PyObject_GetAttr(process_set != nullptr ? process_set : function.default_set.ptr(),
                       function.native_set_name.ptr()));
  if (!set) PyErr_Clear();
  return set && PyCapsule_CheckExact(set.ptr()) ? std::move(set) : py::object();
}

// Returns the tensor that will hold the result, or None if the engine is to allocate that. Empty if
// the call needs the general path.
py::object prepare(const Function& function, const Slots& slots, const ProcessSetInfo& set,
                   SingleOperation& operation) {
  const PlainTensors& library = *function.library;
  const py::handle tensor = slots[kTensor];
  const py::handle out = slots[kOut];
  Signature& signature = operation.signature;
  Buffer& buffer = operation.buffers.front();
  signature.kind = function.kind;
  std::byte* input = nullptr;
  if (!library.view(tensor, function.in_place, signature.tensors.front(), input)) return {};
  const bool sends = function.kind == Kind::kSend;
  if (!function.in_place && !sends && library.needs_gradient(tensor)) return {};
  buffer.in = input;
  read_arguments(operation, set,
                 {.name = slots[kName],
                  .op = slots[kOp],
                  .prescale = slots[kPrescale],
                  .postscale = slots[kPostscale],
                  .root = slots[kRoot],
                  .tag = slots[kTag],
                  .splits = {}});
  if (sends) return py::none();
  if (function.in_place) {
    buffer.out = input;
    return py::reinterpret_borrow<py::object>(tensor);
  }
  TensorType& type = operation.output_type;
  if (out) {
    std::byte* output = nullptr;
    if (!library.view(out, true, type, output) || library.needs_gradient(out)) return {};
    set_output(operation, set, type, output);
    const std::span read(buffer.in, operation.input_bytes(0));
    if (overwrites(function.kind, read, {buffer.out, buffer.out_bytes})) return {};
    return py::reinterpret_borrow<py::object>(out);
  }
  if (signature.has_row_counts()) return py::none();

  const bool scatters = function.kind == Kind::kReducescatter;
  type = signature.tensors.front();
  if (scatters) type.shape = scattered_shape(std::move(type.shape), set);
  auto [result, data] = library.empty(tensor, type, scatters);
  buffer.out = data;
  return std::move(result);
}

// As `prepare`, and gives the reservation its operation. For what that refuses, the general path
// comes to the same error, and records the rejected call.
py::object try_prepare(const Function& function, const Slots& slots, const ProcessSetInfo& set,
                       InFlight::Reservation& reservation) {
  std::shared_ptr<SingleOperation> owner = next_operation();
  SingleOperation& operation = *owner;
  reservation.operation = std::move(owner);
  py::object result;
  try {
    result = prepare(function, slots, set, operation);
  } catch (const py::error_already_set& error) {
    if (!error.matches(PyExc_Exception)) throw;
  } catch (const std::exception&) {
    return {};
  }
  if (result) locate(operation, set.ranks.size());
  return result;
}

// For an operation that has succeeded. `prepared` is what `prepare` returned.
py::object result_of(const Function& function, Operation& done, py::handle tensor,
                     py::object prepared) {
  auto& operation = static_cast<SingleOperation&>(done);
  if (function.kind == Kind::kSend) return py::none();
  if (function.kind == Kind::kRecv) return py::int_(operation.source);
  if (prepared.is_none()) {
    return function.library->adopt(tensor, operation.signature.tensors.front(),
                                   operation.gathered.front());
  }
  if (operation.signature.has_row_counts()) {
    check_gathered_rows(operation, operation.output_type.shape.front());
  }
  return prepared;
}

py::object run_plain(const Function& function, const Slots& slots, const BoundSet& set) {
  InFlight::Reservation reservation(set.session->in_flight());
  py::object result = try_prepare(function, slots, set.info, reservation);
  if (!result) return {};
  notify_observer("submit");
  set.session->run(reservation);
  if (function.in_place || slots[kOut] != nullptr) function.library->note_write(result);
  return result_of(function, *reservation.operation, slots[kTensor], std::move(result));
}

class PlainWork final : public Work {
 public:
  PlainWork(const Function& function, std::shared_ptr<Session> session)
      : Work(std::move(session)), function_(function) {}

  // Returns false if the call needs the general path.
  bool submit(const Slots& slots, const ProcessSetInfo& set) {
    prepared_ = try_prepare(function_, slots, set, reservation());
    if (!prepared_) return false;
    py::object input = function_.library->alias(slots[kTensor]);
    py::object output = function_.in_place ? input : py::object();
    if (slots[kOut] != nullptr) output = function_.library->alias(slots[kOut]);
    notify_observer("submit");
    session().submit(reservation(), Wait::kLater);
    hold(std::move(input), output ? std::move(output) : prepared_);
    writes_ = function_.in_place || slots[kOut] != nullptr;
    return true;
  }
  bool writes() const { return writes_; }

 private:
  py::object finish() override {
    session().raise_if_failed(operation());
    py::object result = result_of(function_, operation(), inputs(), prepared_);
    if (writes_) function_.library->write_back(prepared_, outputs());
    return result;
  }

  const Function& function_;
  py::object prepared_;
  bool writes_ = false;
};

// Empty if the call needs the general path.
py::object try_call(const Function& function, const Slots& slots) {
  const py::object capsule = native_set_of(function, slots[kSet]);
  if (!capsule) return {};
  const BoundSet& set = BoundSet::in(capsule);
  if (function.blocks) return run_plain(function, slots, set);
  const auto work = std::make_shared<PlainWork>(function, set.session);
  return work->submit(slots, set.info) ? add_handle(work, work->writes()) : py::object();
}

PyObject* call_fast_path(PyObject* callable, PyObject* const* arguments, size_t count,
                         PyObject* keywords) {
  const Function& function = *reinterpret_cast<FastPath*>(callable)->function;
  try {
    Slots slots{};
    const auto positionals = static_cast<size_t>(PyVectorcall_NARGS(count));
    if (sort_arguments(function, arguments, positionals, keywords, slots)) {
      if (py::object result = try_call(function, slots)) return result.release().ptr();
    }
  } catch (const std::exception&) {
    py::detail::try_translate_exceptions();
    return nullptr;
  }
  return PyObject_Vectorcall(function.general.ptr(), arguments, count, keywords);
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

py::object make_fast_path(py::object general, Kind kind, bool in_place, bool blocks,
                          std::shared_ptr<PlainTensors> library, const py::dict& parameters,
                          size_t positionals) {
  Function function{.general = std::move(general),
                    .kind = kind,
                    .in_place = in_place,
                    .blocks = blocks,
                    .library = std::move(library),
                    .parameters = {},
                    .positionals = std::min(positionals, parameters.size()),
                    .default_set = parameters["process_set"],
                    .native_set_name = interned("_native_set")};
  for (const auto& [key, default_value] : parameters) {
    const auto name = key.cast<std::string>();
    const std::string_view slot = name == "dst" || name == "src" ? kSlotNames[kRoot] : name;
    function.parameters.push_back(
        {.name = interned(name.c_str()),
         .default_value = py::reinterpret_borrow<py::object>(default_value),
         .slot = static_cast<Slot>(std::ranges::find(kSlotNames, slot) - kSlotNames.begin())});
  }
  PyObject* const type = fast_path_type();
  PyObject* const object =
      type == nullptr ? nullptr : PyType_GenericAlloc(reinterpret_cast<PyTypeObject*>(type), 0);
  if (object == nullptr) throw py::error_already_set();
  FastPath& self = *reinterpret_cast<FastPath*>(object);
  self.call = call_fast_path;
  self.function = new Function(std::move(function));
  return py::reinterpret_borrow<py::object>(object);
}

}  // namespace hvd
