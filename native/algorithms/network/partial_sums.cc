#include "algorithms/network/partial_sums.h"

#include <array>

namespace hvd {
namespace {

constexpr size_t kWidened = 512;  // elements widened at a time

bool sums(ReduceOp op) { return op == ReduceOp::kSum || op == ReduceOp::kAverage; }
bool is_float(DType dtype) { return is_real_float(dtype) || is_complex(dtype); }

}  // namespace

std::optional<PartialSums> PartialSums::of(const Kernels& kernels, const Reduction& reduction) {
  const ReduceOp op = reduction.op;
  const bool unscaled = reduction.prescale == 1.0 && reduction.postscale == 1.0;
  const bool is_exact = op == ReduceOp::kMin || op == ReduceOp::kMax ||
                        (!is_float(reduction.dtype) && op != ReduceOp::kAverage);
  if ((unscaled && is_exact) || (sums(op) && is_float(reduction.dtype))) {
    return PartialSums(kernels, reduction);
  }
  return std::nullopt;
}

PartialSums::PartialSums(const Kernels& kernels, const Reduction& whole)
    : kernels_(&kernels), whole_(whole), between_{.dtype = whole.dtype, .op = whole.op} {
  if (!sums(whole.op)) return;
  between_.op = ReduceOp::kSum;
  if (is_real_float(whole.dtype) && size_of(whole.dtype) == 2) between_.dtype = DType::kFloat32;
}

void PartialSums::begin(std::span<const std::byte* const> inputs, std::byte* partial,
                        size_t bytes) const {
  const size_t count = bytes / size_of(whole_.dtype);
  if (growth() == 1) {
    Reduction first = between_;
    first.prescale = whole_.prescale;
    kernels_->reduce(first, inputs, partial, nullptr, count);
    return;
  }
  for (size_t done = 0; done < count; done += kWidened) {
    const size_t length = std::min(kWidened, count - done);
    std::array<double, kWidened> sum;
    sum.fill(-0.0);  // the identity, even for a negative zero
    std::array<double, kWidened> input;
    for (const std::byte* const source : inputs) {
      kernels_->widen(whole_.dtype, source + (2 * done), input.data(), length);
      for (size_t i = 0; i < length; ++i) sum[i] += whole_.prescale * input[i];
    }
    kernels_->narrow(DType::kFloat32, sum.data(), partial + (4 * done), length);
  }
}

bool PartialSums::is_finite(const std::byte* total, size_t bytes) const {
  if (!sums(whole_.op) || !is_float(whole_.dtype)) return true;
  const DType part = part_of(between_.dtype);
  return kernels_->all_finite(part, total, bytes * growth() / size_of(part));
}

void PartialSums::finish(std::byte* total, size_t bytes) const {
  const size_t count = bytes / size_of(whole_.dtype);
  if (whole_.op == ReduceOp::kAverage || whole_.postscale != 1.0) {
    Reduction last = whole_;
    last.dtype = between_.dtype;
    last.prescale = 1.0;
    kernels_->reduce(last, std::array<const std::byte*, 1>{total}, total, nullptr, count);
  }
  for (size_t done = 0; growth() != 1 && done < count; done += kWidened) {
    const size_t length = std::min(kWidened, count - done);
    std::array<double, kWidened> block;
    kernels_->widen(DType::kFloat32, total + (4 * done), block.data(), length);
    kernels_->narrow(whole_.dtype, block.data(), total + (2 * done), length);
  }
}

}  // namespace hvd
