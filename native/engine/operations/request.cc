#include "engine/operations/request.h"

#include <numeric>

namespace hvd {

size_t TensorType::row_bytes() const {
  size_t bytes = size_of(dtype);
  for (size_t axis = 1; axis < shape.size(); ++axis) bytes *= static_cast<size_t>(shape[axis]);
  return bytes;
}

size_t TensorType::bytes() const {
  return row_bytes() * (shape.empty() ? 1 : static_cast<size_t>(shape.front()));
}

Reduction Signature::reduction(DType dtype, size_t ranks) const {
  return {.dtype = dtype,
          .op = op,
          .prescale = prescale,
          .postscale = postscale,
          .ranks = static_cast<int>(ranks)};
}

size_t Request::input_bytes(size_t tensor) const {
  const TensorType& type = signature.tensors[tensor];
  if (!signature.has_row_counts()) return type.bytes();
  const auto end = row_counts.end() - signature.expected_counts;
  const int64_t rows = signature.kind == Kind::kAllgather
                           ? row_counts[tensor]
                           : std::accumulate(row_counts.begin(), end, int64_t{0});
  return static_cast<size_t>(rows) * type.row_bytes();
}

}  // namespace hvd
