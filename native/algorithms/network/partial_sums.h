#pragma once

#include <optional>

#include "algorithms/host/staged.h"

namespace hvd {

// A reduction in three stages: inputs to a host's partial result, partial results to a total, and
// the total to the output. Partial results of 16-bit floats are float32, as on one host.
class PartialSums {
 public:
  // Empty if the stages would change the result by more than the order of a sum does.
  static std::optional<PartialSums> of(const Kernels& kernels, const Reduction& reduction);

  // How many bytes of a partial result stand for one byte of the tensor.
  size_t growth() const { return size_of(between_.dtype) / size_of(whole_.dtype); }
  // `bytes` are the tensor's, in all three.
  void begin(std::span<const std::byte* const> inputs, std::byte* partial, size_t bytes) const;
  const Reduction& between_hosts() const { return between_; }
  // False if the total may have overflowed where the result fits.
  bool is_finite(const std::byte* total, size_t bytes) const;
  // The result takes the total's place.
  void finish(std::byte* total, size_t bytes) const;

 private:
  PartialSums(const Kernels& kernels, const Reduction& whole);

  const Kernels* kernels_;
  Reduction whole_;
  Reduction between_;
};

}  // namespace hvd
