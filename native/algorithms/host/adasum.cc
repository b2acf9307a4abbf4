// Adasum combines a pair as (1 - a.b / 2|a|^2) a + (1 - a.b / 2|b|^2) b, in a binary tree over the
// members. Every *node* of that tree is a weighted sum of the inputs, so only the weights need be
// kept. One pass over the tensor finds the dot products of a level, each member covering its share,
// and a last pass takes the weighted sum. Memory is bounded, and the result is rounded once.
// A member without a partner passes up unchanged, and one that has joined counts as zeros.

#include <array>
#include <limits>
#include <numeric>

#include "algorithms/host/staged.h"

namespace hvd {
namespace {

constexpr size_t kBlock = 256;  // elements widened at a time
using Block = std::array<double, kBlock>;
using Sources = std::span<const std::byte* const>;

struct Dots {
  double across = 0;
  std::array<double, 2> squares{};
};

double dot(const Block& a, const Block& b, size_t count) {
  return std::inner_product(a.data(), a.data() + count, b.data(), 0.0);
}

class Tree {
 public:
  Tree(const Kernels& kernels, const Collective& collective, size_t members)
      : kernels_(kernels),
        collective_(collective),
        element_(size_of(collective.reduction.dtype)),
        weights_(members, 1.0),
        source_of_(members) {
    for (size_t member = 1; member < members; ++member) {
      source_of_[member] = source_of_[member - 1] + (collective.contributes(member - 1) ? 1 : 0);
    }
  }

  // For the pairs of nodes that cover `width` members each.
  void add_dots(size_t width, Sources sources, size_t bytes, std::vector<Dots>& pairs) const {
    for (size_t offset = 0; offset < bytes; offset += kBlock * element_) {
      const size_t count = std::min(kBlock, (bytes - offset) / element_);
      for (size_t pair = 0; pair < pairs.size(); ++pair) {
        const Block a = evaluate(everyone().piece(2 * pair, width), sources, offset, count);
        const Block b = evaluate(everyone().piece((2 * pair) + 1, width), sources, offset, count);
        pairs[pair].across += dot(a, b, count);
        pairs[pair].squares[0] += dot(a, a, count);
        pairs[pair].squares[1] += dot(b, b, count);
      }
    }
  }

  void merge_level(size_t width, const std::vector<Dots>& pairs) {
    for (size_t member = 0; member < weights_.size(); ++member) {
      const size_t node = member / width;
      const Dots& dots = pairs[node / 2];
      const double square = dots.squares.at(node % 2);
      if (square < std::numeric_limits<double>::min()) continue;
      weights_[member] *= 1 - (dots.across / (2 * square));
    }
  }

  void write_root(Sources sources, std::byte* out, std::byte* copy, size_t bytes) const {
    const Reduction& reduction = collective_.reduction;
    for (size_t offset = 0; offset < bytes; offset += kBlock * element_) {
      const size_t count = std::min(kBlock, (bytes - offset) / element_);
      Block root = evaluate(everyone(), sources, offset, count);
      for (double& value : root) value *= reduction.prescale * reduction.postscale;
      for (std::byte* const to : {out, copy}) {
        if (to != nullptr) kernels_.narrow(reduction.dtype, root.data(), to + offset, count);
      }
    }
  }

 private:
  Range everyone() const { return {.begin = 0, .end = weights_.size()}; }

  Block evaluate(Range node, Sources sources, size_t offset, size_t count) const {
    Block sum{};
    Block input;
    for (size_t member = node.begin; member < node.end; ++member) {
      if (!collective_.contributes(member)) continue;
      kernels_.widen(collective_.reduction.dtype, sources[source_of_[member]] + offset,
                     input.data(), count);
      for (size_t i = 0; i < count; ++i) sum[i] += weights_[member] * input[i];
    }
    return sum;
  }

  const Kernels& kernels_;
  const Collective& collective_;
  size_t element_;
  std::vector<double> weights_;
  std::vector<size_t> source_of_;  // by member; the sources leave out those that have joined
};

}  // namespace

Task adasum(DataChannel& channel, const Kernels& kernels, const Collective& collective) {
  const size_t members = channel.layout().members;
  const std::vector<Range> shares =
      even_shares({.begin = 0, .end = collective.data.size()}, members);
  Tree tree(kernels, collective, members);

  for (size_t width = 1; width < members; width *= 2) {
    std::vector<Dots> pairs(pieces_in(members, 2 * width));
    Task measure = staged_reduce(
        channel, collective, shares,
        Combine(kernels, [&](Sources sources, std::byte* /*out*/, std::byte* /*copy*/,
                             size_t bytes) { tree.add_dots(width, sources, bytes, pairs); }),
        Results::kDiscard);
    co_await measure;

    const std::span<std::byte> dots = std::as_writable_bytes(std::span(pairs));
    Collective total;
    total.reduction.dtype = DType::kFloat64;
    total.data.append(dots.data(), dots.data(), dots.size());
    Task add_up =
        staged_reduce(channel, total, even_shares({.begin = 0, .end = dots.size()}, members),
                      Combine(kernels, total.reduction), Results::kAllgather);
    co_await add_up;
    tree.merge_level(width, pairs);
  }

  Task apply = staged_reduce(
      channel, collective, shares,
      Combine(kernels, [&tree](Sources sources, std::byte* out, std::byte* copy,
                               size_t bytes) { tree.write_root(sources, out, copy, bytes); }),
      Results::kAllgather);
  co_await apply;
}

}  // namespace hvd
