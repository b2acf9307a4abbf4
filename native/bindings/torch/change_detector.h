#pragma once

#include <optional>

#include "bindings/torch/tensor_calls.h"

namespace hvd::torch {

// Tells whether a gradient has been written. See hvdlib/torch/_optimizer/changes.py. None of its
// methods reads the gradient's elements.
class ChangeDetector {
 public:
  ChangeDetector() = default;
  // It `marks` only a plain CPU tensor without other users.
  ChangeDetector(pybind11::handle gradient, bool marks)
      : version_(version_of(gradient)), marked_memory_(marks ? mark_copy_on_write(gradient) : 0) {}

  // Removes the mark, with which torch cannot move or grow the gradient's storage.
  void reset(pybind11::handle gradient, std::optional<uint64_t> new_checksum) {
    if (marked_memory_ != 0) remove_mark(gradient);
    checksum = new_checksum;
    marked_memory_ = 0;
    version_ = version_of(gradient);
  }

  // Until it has one, it sees only the writes that torch counts.
  bool needs_checksum() const { return marked_memory_ == 0 && !checksum; }
  // True only if nothing has been written.
  bool is_unchanged(pybind11::handle gradient) const {
    return marked_memory_ != 0 && !was_overwritten(gradient) && is_marked(gradient, marked_memory_);
  }
  // True only if something has been written.
  bool was_overwritten(pybind11::handle gradient) const { return version_ != version_of(gradient); }
  // Empty if that depends on the checksum.
  std::optional<bool> has_changed(pybind11::handle gradient) const {
    if (is_unchanged(gradient)) return false;
    if (checksum) return std::nullopt;
    return marked_memory_ != 0 || was_overwritten(gradient);
  }

  std::optional<uint64_t> checksum;

 private:
  Version version_;
  uint64_t marked_memory_ = 0;
};

}  // namespace hvd::torch
