#pragma once

#include <pybind11/pybind11.h>

#include <utility>

// What the optimizer asks of a tensor. Nothing is compiled against torch, so these are calls of its
// Python API, which need the GIL and may let other threads run.
namespace hvd::torch {

// The private ones come from hvdlib/torch/_internals.py.
struct Internals {
  pybind11::object tensor_type;
  pybind11::object strided;
  pybind11::object lazy_clone;
  pybind11::object is_copy_on_write;
  pybind11::object storage_address;
  pybind11::object storage_use_count;
};
void set_internals(Internals given);

pybind11::object grad_of(pybind11::handle parameter);
void set_grad(pybind11::handle parameter, pybind11::handle gradient);
// Neither of a subclass nor part of a graph.
bool is_bare(pybind11::handle tensor);
bool is_strided(pybind11::handle tensor);
// Whether no other tensor or array can see what is written to this one.
bool owns_memory(pybind11::handle tensor);
// The tensor itself if the caller alone can see its memory, and otherwise a clone.
pybind11::object unshared(pybind11::object tensor);

// It changes with each write that torch counts, and differs between tensors.
using Version = std::pair<uint64_t, uint64_t>;
Version version_of(pybind11::handle tensor);

// The next write removes the mark, and copies nothing, since the other party is gone. The tensor
// owns its memory. Returns what identifies that, or 0 if it cannot be marked.
uint64_t mark_copy_on_write(pybind11::handle tensor);
bool is_marked(pybind11::handle tensor, uint64_t memory);
void remove_mark(pybind11::handle tensor);

}  // namespace hvd::torch
