#pragma once

#include <pybind11/pybind11.h>

#include <tuple>

namespace hvd::torch {

class SteadyGradients;

// What autograd calls before and after it adds to one parameter's `.grad`. Each of backward's
// matrix products empties the caches, so Python code that runs between two of them costs many times
// what it would in a loop. It runs only for what `steady` does not expect.
struct GradientHooks {
  // A capsule that owns a new instance, and the two callables.
  static std::tuple<pybind11::capsule, pybind11::object, pybind11::object> make(
      pybind11::object before, pybind11::object after);
  static GradientHooks& in(pybind11::handle capsule);

  pybind11::object before;
  pybind11::object after;
  SteadyGradients* steady = nullptr;  // while that holds the gradient
  size_t index = 0;                   // of the gradient, there
};

}  // namespace hvd::torch
