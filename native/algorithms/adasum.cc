// Adasum combines a pair as (1 - a.b / 2|a|^2) a + (1 - a.b / 2|b|^2) b, in a binary tree over the
// members. Every node of that tree is a weighted sum of the inputs, so all its dot products follow
// from the inputs' Gram matrix. That gives two passes whatever the depth, in bounded memory and
// with one rounding: find the matrix, each member over its share; then take the weighted sum.
// A member without a partner passes up unchanged, and one that has joined counts as zeros.

#include "algorithms/adasum.h"

#include <limits>
#include <numeric>

#include "algorithms/staged_reduce.h"

namespace hvd {
namespace {

constexpr size_t kBlock = 256;  // elements widened at a time

class WeightedSum {
 public:
  WeightedSum(const Kernels& kernels, const Job& job, size_t members)
      : kernels_(kernels),
        reduction_(job.reduction),
        element_(size_of(job.reduction.dtype)),
        members_(members),
        gram_(members * members),
        weights_(members, 1.0),
        wide_((members + 1) * kBlock) {
    for (size_t member = 0; member < members; ++member) {
      if (job.contributes(member)) present_.push_back(member);
    }
  }

  std::span<double> gram() { return gram_; }

  void add_dot_products(std::span<const std::byte* const> sources, size_t bytes) {
    for (size_t offset = 0; offset < bytes; offset += kBlock * element_) {
      const size_t count = widen(sources, offset, bytes);
      for (size_t i = 0; i < sources.size(); ++i) {
        for (size_t j = 0; j <= i; ++j) {
          gram_[(present_[i] * members_) + present_[j]] +=
              std::inner_product(row(i), row(i) + count, row(j), 0.0);
        }
      }
    }
  }

  void choose_weights() {
    for (size_t width = 1; width < members_; width *= 2) {
      for (size_t first = 0; first + width < members_; first += 2 * width) {
        const Range a{.begin = first, .end = first + width};
        const Range b{.begin = a.end, .end = std::min(members_, a.end + width)};
        const double across = dot(a, b);
        shrink(a, across);
        shrink(b, across);
      }
    }
    for (double& weight : weights_) weight *= reduction_.prescale * reduction_.postscale;
  }

  void combine(std::span<const std::byte* const> sources, std::byte* out, std::byte* copy,
               size_t bytes) {
    double* const sum = row(members_);
    for (size_t offset = 0; offset < bytes; offset += kBlock * element_) {
      const size_t count = widen(sources, offset, bytes);
      std::fill_n(sum, count, 0.0);
      for (size_t i = 0; i < sources.size(); ++i) {
        const double weight = weights_[present_[i]];
        for (size_t k = 0; k < count; ++k) sum[k] += weight * row(i)[k];
      }
      for (std::byte* const target : {out, copy}) {
        if (target != nullptr) kernels_.narrow(reduction_.dtype, sum, target + offset, count);
      }
    }
  }

 private:
  double* row(size_t index) { return wide_.data() + (index * kBlock); }

  size_t widen(std::span<const std::byte* const> sources, size_t offset, size_t bytes) {
    const size_t count = std::min(kBlock, (bytes - offset) / element_);
    for (size_t i = 0; i < sources.size(); ++i) {
      kernels_.widen(reduction_.dtype, sources[i] + offset, row(i), count);
    }
    return count;
  }

  // Of the nodes that cover the members in `a` and in `b`. Only the lower triangle is stored.
  double dot(Range a, Range b) const {
    double total = 0;
    for (size_t i = a.begin; i < a.end; ++i) {
      for (size_t j = b.begin; j < b.end; ++j) {
        total += weights_[i] * weights_[j] * gram_[(std::max(i, j) * members_) + std::min(i, j)];
      }
    }
    return total;
  }

  void shrink(Range node, double across) {
    const double square = dot(node, node);
    if (square < std::numeric_limits<double>::min()) return;
    for (size_t i = node.begin; i < node.end; ++i) weights_[i] *= 1 - (across / (2 * square));
  }

  const Kernels& kernels_;
  const Reduction& reduction_;
  size_t element_;
  size_t members_;
  std::vector<size_t> present_;
  std::vector<double> gram_;
  std::vector<double> weights_;
  std::vector<double> wide_;
};

}  // namespace

Task adasum(Staging& staging, const Kernels& kernels, const Job& job) {
  const size_t members = staging.layout().members;
  const std::vector<Range> shares = even_shares({.begin = 0, .end = job.data.size()}, members);
  WeightedSum sum(kernels, job, members);

  Task measure = staged_reduce(
      staging, job, shares,
      [&sum](auto sources, std::byte* /*out*/, std::byte* /*copy*/, size_t bytes) {
        sum.add_dot_products(sources, bytes);
      },
      Results::kDiscard);
  co_await measure;

  const std::span<std::byte> gram = std::as_writable_bytes(sum.gram());
  Job total;
  total.reduction.dtype = DType::kFloat64;
  total.data.append(gram.data(), gram.data(), gram.size());
  Task add_up =
      staged_reduce(staging, total, even_shares({.begin = 0, .end = gram.size()}, members),
                    combine_with(kernels, total.reduction), Results::kAllgather);
  co_await add_up;

  sum.choose_weights();
  Task apply = staged_reduce(
      staging, job, shares,
      [&sum](auto sources, std::byte* out, std::byte* copy, size_t bytes) {
        sum.combine(sources, out, copy, bytes);
      },
      Results::kAllgather);
  co_await apply;
}

}  // namespace hvd
