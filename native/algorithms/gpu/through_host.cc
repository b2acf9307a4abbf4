// The job is cut into *steps* that fit a quarter of the pinned memory. A step *loads* its input
// from the GPU, runs on the host, and *stores* its output. Steps alternate between two pairs of
// buffers, and step t+1 is loaded before step t runs, so the copies overlap with the host's work.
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
  Job job;
  const std::byte* out = nullptr;
};

class Cutter {
 public:
  Cutter(const HostRoute& route, const Job& job) : route_(route), job_(job) {
    if (job.kind == Kind::kAllreduce || job.kind == Kind::kBroadcast) {
      piece_ = is_whole() ? job.data.size() : kStepBytes;
      steps_ = pieces_in(job.data.size(), piece_);
    } else {
      piece_ = kStepBytes / route.members / kLargestElement * kLargestElement;
      steps_ = pieces_in(job.kind == Kind::kReducescatter ? job.outgoing[0].size() : job.longest,
                         piece_);
    }
  }

  // Adasum's coefficients depend on the whole tensor.
  bool is_whole() const { return job_.reduction.op == ReduceOp::kAdasum; }
  size_t steps() const { return steps_; }

  Step step(size_t index, const std::byte* in, std::byte* out) const {
    Step step;
    step.out = out;
    step.job.kind = job_.kind;
    step.job.reduction = job_.reduction;
    step.job.root = job_.root;
    step.job.absent = job_.absent;
    const bool by_member = job_.kind != Kind::kAllreduce && job_.kind != Kind::kBroadcast;
    step.job.data.append(in, out, by_member ? cut_by_member(index, step) : cut_stream(index, step));
    return step;
  }

 private:
  size_t cut_stream(size_t index, Step& step) const {
    const Range piece = Range{.begin = 0, .end = job_.data.size()}.piece(index, piece_);
    if (!route_.gpu) return piece.size();
    const bool sends = job_.kind != Kind::kBroadcast || job_.root == route_.self;
    job_.data.for_each(
        piece, [&](const Stream::Segment& segment, size_t inside, size_t /*offset*/, size_t bytes) {
          if (sends) step.loads.emplace_back(segment.in + inside, bytes);
          step.stores.emplace_back(segment.out + inside, bytes);
        });
    return piece.size();
  }

  size_t cut_by_member(size_t index, Step& step) const {
    const Stream::Segment& tensor = job_.data.segments().front();
    for (const Range& range : job_.outgoing) {
      const Range piece = range.piece(index, piece_);
      append_range(step.job.outgoing, piece.size());
      if (route_.gpu) step.loads.emplace_back(tensor.in + piece.begin, piece.size());
    }
    for (const Range& range : job_.incoming) {
      const Range piece = range.piece(index, piece_);
      append_range(step.job.incoming, piece.size());
      if (route_.gpu) step.stores.emplace_back(tensor.out + piece.begin, piece.size());
    }
    if (job_.kind == Kind::kReducescatter) {
      const Range share = job_.outgoing[route_.self];
      const Range piece = share.piece(index, piece_);
      step.stores.emplace_back(tensor.out + (piece.begin - share.begin), piece.size());
    }
    step.job.longest = Range{.begin = 0, .end = job_.longest}.piece(index, piece_).size();
    return step.job.outgoing.back().end;
  }

  const HostRoute& route_;
  const Job& job_;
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

Task run_without_tensors(const HostRoute& route, const Cutter& cutter) {
  for (size_t index = 0; index < cutter.steps(); ++index) {
    const Step step = cutter.step(index, nullptr, nullptr);
    Task task = route.run_on_host(step.job);
    co_await task;
  }
}

Task run_pipeline(const HostRoute& route, const Cutter& cutter) {
  const Gpu& gpu = *route.gpu;
  std::array<GpuEvent, 2> loaded{GpuEvent(route.gpu), GpuEvent(route.gpu)};
  std::array<Step, 2> steps;
  const auto begin = [&](size_t index) {
    const size_t side = index % 2;
    std::byte* const in =
        cutter.is_whole() ? route.whole.data() : gpu.pinned() + (2 * side * kStepBytes);
    steps[side] = cutter.step(index, in, cutter.is_whole() ? in : in + kStepBytes);
    load(gpu, steps[side], in);
    loaded[side].record(gpu.stream());
  };
  begin(0);
  for (size_t index = 0; index < cutter.steps(); ++index) {
    if (index + 1 < cutter.steps()) begin(index + 1);
    Pollable& input = loaded[index % 2];
    co_await input;
    Task task = route.run_on_host(steps[index % 2].job);
    co_await task;
    store(gpu, steps[index % 2]);
  }
  co_await loaded[0].record(gpu.stream());
}

}  // namespace

Task run_through_host(HostRoute route, const Job& job) {
  const Cutter cutter(route, job);
  if (cutter.is_whole() && route.gpu) route.whole.resize(job.data.size());
  Task task = route.gpu ? run_pipeline(route, cutter) : run_without_tensors(route, cutter);
  co_await task;
  route.whole = std::vector<std::byte>();
}

}  // namespace hvd
