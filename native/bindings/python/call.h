#pragma once

#include <pybind11/pybind11.h>

#include <memory>
#include <vector>

#include "bindings/python/tensors.h"
#include "engine/operations/arguments.h"

// Turns Python's arguments into an Operation. Only their types are checked here, and the rules for
// their values are in engine/operations/arguments.h.
namespace hvd {

// A null handle stands for an argument that was left out.
struct PythonArguments {
  pybind11::handle name;
  pybind11::handle op;
  pybind11::handle prescale;
  pybind11::handle postscale;
  pybind11::handle root;  // or a message's peer
  pybind11::handle tag;
  pybind11::handle splits;  // a list of ints
};

// Checks and completes an operation that has its kind and tensors. Throws as check_and_complete
// does, or a TypeError.
void read_arguments(Operation& operation, const ProcessSetInfo& set, const PythonArguments& given);

// For TensorFlow, which needs these when it builds a graph.
std::optional<std::string> read_name(pybind11::handle name);
Given<int64_t> read_op(pybind11::handle op);
double read_factor(pybind11::handle factor, const char* parameter);

// A collective as the general path states it.
struct Call {
  const ProcessSetInfo& set;
  Kind kind;
  pybind11::handle name;
  pybind11::list inputs;
  pybind11::list outputs;  // one for each input; none to send, and perhaps if there is no result
  // (op, prescale, postscale, Role, root) to reduce, the splits for alltoall, the root to broadcast
  // or gather, (root, splits) to scatter, or a message's (peer, tag).
  pybind11::handle detail;
  // None, or by index the layouts of the tensors that are written through a copy.
  pybind11::handle originals;
  bool has_out;  // the one output is the program's `out`
};

// Where the call's tensors lie, if that is a GPU. Throws std::invalid_argument if they differ.
std::optional<GpuLocation> gpu_location_of(const Call& call);

std::shared_ptr<Operation> make_operation(const Call& call);
// For a call that `has_out`. Returns the rows of `out` if they are still to be checked.
std::optional<int64_t> read_output(Operation& operation, const Call& call);
// For a result that is to be copied to `out`.
void check_output(pybind11::handle result, pybind11::handle out);

}  // namespace hvd
