// The collective is cut into *steps* that fit a quarter of the pinned memory. A step *loads* its
// input from the GPU, runs on the host, and *stores* its output. Steps alternate between two pairs
// of buffers, and step t+1 is loaded before step t runs, so the copies overlap with the host's
// work.
//
// All copies are on one stream. Store t-2 precedes load t there, so once step t has been loaded its
// output buffer is free too.

#include "algorithms/gpu/through_host.h"

#include <algorithm>
#include <array>
#include <optional>
#include <utility>

namespace hvd {
namespace {

constexpr size_t kStepBytes = Gpu::kPinnedBytes / 4;
constexpr size_t kLargestElement = 16;

// The pieces lie one after another in the host's buffers.
struct Step {
  std::vector<std::span<const std::byte>> loads;
  std::vector<std::span<std::byte>> stores;
  Collective collective;
  const std::byte* out = nullptr;
};

class Splitter {
 public:
  Splitter(const HostPath& path, const Collective& collective)
      : path_(path), collective_(collective) {
    if (collective.kind == Kind::kAllreduce || collective.kind == Kind::kBroadcast) {
      piece_ = is_whole() ? collective.data.size() : kStepBytes;
      steps_ = pieces_in(collective.data.size(), piece_);
    } else {
      piece_ = kStepBytes / path.members / kLargestElement * kLargestElement;
      const size_t share = std::ranges::max(collective.outgoing, {}, &Range::size).size();
      steps_ =
          pieces_in(collective.kind == Kind::kReducescatter ? share : collective.longest, piece_);
    }
  }

  // Adasum's coefficients depend on the whole tensor.
  bool is_whole() const { return collective_.reduction.op == ReduceOp::kAdasum; }
  size_t steps() const { return steps_; }

  Step step(size_t index, const std::byte* in, std::byte* out) const {
    Step step;
    step.out = out;
    step.collective.kind = collective_.kind;
    step.collective.reduction = collective_.reduction;
    step.collective.root = collective_.root;
    step.collective.absent = collective_.absent;
    const bool by_member =
        collective_.kind != Kind::kAllreduce && collective_.kind != Kind::kBroadcast;
    step.collective.data.append(
        in, out, by_member ? split_by_member(index, step) : split_segments(index, step));
    return step;
  }

 private:
  size_t split_segments(size_t index, Step& step) const {
    const Range piece = Range{.begin = 0, .end = collective_.data.size()}.piece(index, piece_);
    if (!path_.gpu) return piece.size();
    const bool sends = collective_.kind != Kind::kBroadcast || collective_.root == path_.self;
    collective_.data.for_each(piece, [&](const SegmentList::Segment& segment, size_t inside,
                                         size_t /*offset*/, size_t bytes) {
      if (sends) step.loads.emplace_back(segment.in + inside, bytes);
      step.stores.emplace_back(segment.out + inside, bytes);
    });
    return piece.size();
  }

  size_t split_by_member(size_t index, Step& step) const {
    const SegmentList::Segment& tensor = collective_.data.segments().front();
    for (const Range& range : collective_.outgoing) {
      const Range piece = range.piece(index, piece_);
      append_range(step.collective.outgoing, piece.size());
      if (path_.gpu) step.loads.emplace_back(tensor.in + piece.begin, piece.size());
    }
    for (const Range& range : collective_.incoming) {
      const Range piece = range.piece(index, piece_);
      append_range(step.collective.incoming, piece.size());
      if (path_.gpu) step.stores.emplace_back(tensor.out + piece.begin, piece.size());
    }
    if (collective_.kind == Kind::kReducescatter) {
      const Range share = collective_.outgoing[path_.self];
      const Range piece = share.piece(index, piece_);
      step.stores.emplace_back(tensor.out + (piece.begin - share.begin), piece.size());
    }
    step.collective.longest =
        Range{.begin = 0, .end = collective_.longest}.piece(index, piece_).size();
    return step.collective.outgoing.back().end;
  }

  const HostPath& path_;
  const Collective& collective_;
  size_t piece_ = 0;
  size_t steps_ = 0;
};

void load(const Gpu& gpu, const Step& step, std::byte* to) {
  for (const auto piece : step.loads) {
    gpu.copy_to_host(to, piece.data(), piece.size());
    to += piece.size();
  }
}

void store(const Gpu& gpu, const Step& step) {
  const std::byte* from = step.out;
  for (const auto piece : step.stores) {
    gpu.copy_to_device(piece.data(), from, piece.size());
    from += piece.size();
  }
}

Task run_without_tensors(const HostPath& path, const Splitter& splitter) {
  for (size_t index = 0; index < splitter.steps(); ++index) {
    const Step step = splitter.step(index, nullptr, nullptr);
    Task task = path.run_on_host(step.collective);
    co_await task;
  }
}

Task run_pipeline(const HostPath& path, const Splitter& splitter) {
  const Gpu& gpu = *path.gpu;
  std::array<GpuEvent, 2> loaded{GpuEvent(path.gpu), GpuEvent(path.gpu)};
  std::array<Step, 2> steps;
  const auto begin = [&](size_t index) {
    const size_t side = index % 2;
    std::byte* const in =
        splitter.is_whole() ? path.whole.data() : gpu.pinned() + (2 * side * kStepBytes);
    steps[side] = splitter.step(index, in, splitter.is_whole() ? in : in + kStepBytes);
    load(gpu, steps[side], in);
    loaded[side].record(gpu.copy_stream());
  };
  begin(0);
  for (size_t index = 0; index < splitter.steps(); ++index) {
    if (index + 1 < splitter.steps()) begin(index + 1);
    Pollable& input = loaded[index % 2];
    co_await input;
    Task task = path.run_on_host(steps[index % 2].collective);
    co_await task;
    store(gpu, steps[index % 2]);
  }
  co_await loaded[0].record(gpu.copy_stream());
}

}  // namespace

Task run_through_host(HostPath path, const Collective& collective) {
  const Splitter splitter(path, collective);
  if (splitter.is_whole() && path.gpu) path.whole.resize(collective.data.size());
  Task task = path.gpu ? run_pipeline(path, splitter) : run_without_tensors(path, splitter);
  co_await task;
  path.whole = std::vector<std::byte>();
}

}  // namespace hvd
