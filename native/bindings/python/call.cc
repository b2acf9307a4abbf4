#include "bindings/python/call.h"

#include <stdexcept>
#include <utility>

#include "bindings/python/call_site.h"
#include "bindings/python/text.h"

namespace py = pybind11;

namespace hvd {
namespace {

std::string repr_of(py::handle value) { return encode_text(py::repr(value)); }

bool is_missing(py::handle value) { return !value || value.is_none(); }

std::optional<int64_t> as_integer(py::handle value) {
  const int64_t number = PyLong_AsLongLong(value.ptr());
  if (number != -1 || PyErr_Occurred() == nullptr) return number;
  PyErr_Clear();
  return std::nullopt;
}

Given<int64_t> read_integer(py::handle value) {
  if (const std::optional<int64_t> number = as_integer(value)) return {.value = number, .text = {}};
  return {.value = std::nullopt, .text = repr_of(value)};
}

Given<std::vector<int64_t>> read_splits(py::handle splits) {
  std::vector<int64_t> counts;
  for (const py::handle item : splits) {
    const std::optional<int64_t> count = as_integer(item);
    if (!count) return {.value = std::nullopt, .text = repr_of(splits)};
    counts.push_back(*count);
  }
  return {.value = std::move(counts), .text = {}};
}

void check_same_device(py::handle tensor, py::handle out) {
  const auto device_of = [](py::handle native) {
    const std::optional<GpuLocation> location = gpu_location_of(native);
    return location ? "on GPU " + std::to_string(location->ordinal) : "in host memory";
  };
  if (gpu_location_of(tensor) == gpu_location_of(out)) return;
  throw std::invalid_argument("out is " + device_of(out) + ", but the tensor is " +
                              device_of(tensor));
}

}  // namespace

std::optional<std::string> read_name(py::handle name) {
  if (is_missing(name)) return std::nullopt;
  if (!PyUnicode_Check(name.ptr())) {
    throw py::type_error("name must be a string or None, not " + repr_of(py::type::of(name)));
  }
  std::string text = encode_text(name);
  return text.empty() ? std::nullopt : std::optional(std::move(text));
}

Given<int64_t> read_op(py::handle op) {
  if (is_missing(op)) return {.value = static_cast<int64_t>(ReduceOp::kAverage), .text = {}};
  // Sum is 1 and Average is 0, so that a misplaced average=True would select a sum.
  if (PyBool_Check(op.ptr())) return {.value = std::nullopt, .text = repr_of(op)};
  return read_integer(op);
}

double read_factor(py::handle factor, const char* parameter) {
  const double number = PyFloat_AsDouble(factor.ptr());
  if (number == -1.0 && PyErr_Occurred() != nullptr) {
    PyErr_Clear();
    throw py::type_error(std::string(parameter) + " must be a number, not " + repr_of(factor));
  }
  return number;
}

void read_arguments(Operation& operation, const ProcessSetInfo& set, const PythonArguments& given) {
  if (given.name) operation.name = read_name(given.name);
  Signature& signature = operation.signature;
  if (given.prescale) signature.prescale = read_factor(given.prescale, "prescale_factor");
  if (given.postscale) signature.postscale = read_factor(given.postscale, "postscale_factor");
  Arguments arguments;  // Braces would zero all of it, which shows in a small call's time.
  arguments.op = read_op(given.op);
  if (!is_missing(given.root)) arguments.root = read_integer(given.root);
  if (given.tag) arguments.tag = read_integer(given.tag);
  if (!is_missing(given.splits)) arguments.splits = read_splits(given.splits);
  check_and_complete(operation, set, arguments);
}

std::optional<GpuLocation> gpu_location_of(const Call& call) {
  if (call.inputs.empty()) return std::nullopt;
  const std::optional<GpuLocation> location = gpu_location_of(call.inputs[0]);
  for (size_t index = 1; index < call.inputs.size(); ++index) {
    if (gpu_location_of(call.inputs[index]) == location) continue;
    throw std::invalid_argument("tensors 0 and " + std::to_string(index) +
                                " of the group are on different devices");
  }
  return location;
}

std::shared_ptr<Operation> make_operation(const Call& call) {
  auto operation = std::make_shared<Operation>();
  Signature& signature = operation->signature;
  signature.kind = call.kind;
  const size_t count = call.inputs.size();
  signature.tensors.resize(count);
  operation->buffers.resize(count);
  for (size_t index = 0; index < count; ++index) {
    Buffer& buffer = operation->buffers[index];
    buffer.in = view_tensor(call.inputs[index], signature.tensors[index]);
    if (signature.has_row_counts() || call.outputs.empty()) continue;
    buffer.out = data_of(call.outputs[index]);
  }

  PythonArguments given;
  given.name = call.name;
  if (reduces(call.kind)) {
    // The tuple keeps its items alive.
    const auto detail = call.detail.cast<py::tuple>();
    given.op = detail[0].ptr();
    given.prescale = detail[1].ptr();
    given.postscale = detail[2].ptr();
    operation->role = static_cast<Role>(detail[3].cast<uint8_t>());
    given.root = detail[4].ptr();
  } else if (call.kind == Kind::kScatter || is_message(call.kind)) {
    const auto detail = call.detail.cast<py::tuple>();
    given.root = detail[0].ptr();
    (is_message(call.kind) ? given.tag : given.splits) = detail[1].ptr();
  } else if (has_root(call.kind)) {
    given.root = call.detail;
  } else if (call.kind == Kind::kAlltoall) {
    given.splits = call.detail;
  }
  read_arguments(*operation, call.set, given);
  locate(*operation, call.set.ranks.size());
  return operation;
}

std::optional<int64_t> read_output(Operation& operation, const Call& call) {
  check_same_device(call.inputs[0], call.outputs[0]);
  TensorType type;
  std::byte* const data = view_tensor(call.outputs[0], type);
  set_output(operation, call.set, type, data);
  return operation.signature.has_row_counts() ? std::optional(type.shape.front()) : std::nullopt;
}

void check_output(py::handle result, py::handle out) {
  check_same_device(result, out);
  TensorType result_type;
  TensorType output_type;
  view_tensor(result, result_type);
  view_tensor(out, output_type);
  check_output(result_type, output_type);
}

}  // namespace hvd
