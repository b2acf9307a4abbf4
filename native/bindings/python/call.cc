#include "bindings/python/call.h"

#include <pybind11/stl.h>

#include <stdexcept>
#include <utility>

#include "bindings/python/call_site.h"
#include "bindings/python/text.h"
#include "engine/operations/describe.h"

namespace py = pybind11;

namespace hvd {
namespace {

constexpr size_t kMaxNameBytes = 65536;
constexpr size_t kMaxGroup = 100000;

std::string repr_of(py::handle value) { return encode_text(py::repr(value)); }

std::optional<std::string> read_name(py::handle name) {
  if (name.is_none()) return std::nullopt;
  if (!PyUnicode_Check(name.ptr())) {
    throw py::type_error("name must be a string or None, not " + repr_of(py::type::of(name)));
  }
  std::string text = encode_text(name);
  if (text.size() > kMaxNameBytes) throw std::invalid_argument("the name exceeds 65536 bytes");
  return text.empty() ? std::nullopt : std::optional(std::move(text));
}

double read_factor(py::handle value, const char* parameter) {
  const double factor = PyFloat_AsDouble(value.ptr());
  if (factor == -1.0 && PyErr_Occurred() != nullptr) {
    PyErr_Clear();
    throw py::type_error(std::string(parameter) + " must be a number, not " + repr_of(value));
  }
  return factor;
}

void read_reduction(const py::tuple& detail, size_t members, Signature& signature) {
  const Py_ssize_t op = PyNumber_AsSsize_t(detail[0].ptr(), nullptr);
  if (op < 0 || op > static_cast<Py_ssize_t>(ReduceOp::kProduct)) {
    PyErr_Clear();
    throw std::invalid_argument("op must be Average, Sum, Adasum, Min, Max or Product, not " +
                                repr_of(detail[0]));
  }
  signature.op = static_cast<ReduceOp>(op);
  signature.prescale = read_factor(detail[1], "prescale_factor");
  signature.postscale = read_factor(detail[2], "postscale_factor");
  for (const TensorType& type : signature.tensors) {
    const std::string_view why = why_undefined(signature.reduction(type.dtype, members));
    if (!why.empty()) throw std::invalid_argument(describe(signature) + ": " + std::string(why));
  }
}

void take_row_counts(Operation& operation) {
  for (TensorType& type : operation.signature.tensors) {
    if (type.shape.empty()) type.shape.push_back(1);
    operation.row_counts.push_back(std::exchange(type.shape.front(), TensorType::kAnyRows));
  }
}

}  // namespace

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
  const size_t count = call.inputs.size();
  if (count > kMaxGroup) throw std::invalid_argument("a group holds at most 100000 tensors");
  auto operation = std::make_shared<Operation>();
  operation->set = call.set;
  operation->name = read_name(call.name);
  Signature& signature = operation->signature;
  signature.kind = call.kind;
  locate(*operation, call.members);
  signature.tensors.resize(count);
  operation->buffers.resize(count);
  for (size_t index = 0; index < count; ++index) {
    Buffer& buffer = operation->buffers[index];
    buffer.in = view_tensor(call.inputs[index], signature.tensors[index]);
    if (!signature.has_row_counts()) buffer.out = data_of(call.outputs[index]);
  }

  if (signature.has_row_counts()) take_row_counts(*operation);
  if (call.kind == Kind::kAllreduce || call.kind == Kind::kReducescatter) {
    const auto detail = call.detail.cast<py::tuple>();
    read_reduction(detail, call.members, signature);
    if (detail.size() > 3) operation->role = static_cast<Role>(detail[3].cast<uint8_t>());
  } else if (call.kind == Kind::kBroadcast) {
    signature.root = call.detail.cast<int32_t>();
  } else if (call.kind == Kind::kAlltoall) {
    operation->row_counts = call.detail.cast<std::vector<int64_t>>();
  }
  return operation;
}

}  // namespace hvd
