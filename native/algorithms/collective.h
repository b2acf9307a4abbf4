#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "common/bytes.h"
#include "kernels/reduce.h"

namespace hvd {

struct Range {
  size_t begin = 0;
  size_t end = 0;

  size_t size() const { return end - begin; }
  // The index-th stretch of `bytes` bytes, which is empty past the end.
  Range piece(size_t index, size_t bytes) const {
    const size_t first = std::min(end, begin + (index * bytes));
    return {.begin = first, .end = std::min(end, first + bytes)};
  }
};

inline void append_range(std::vector<Range>& ranges, size_t bytes) {
  const size_t begin = ranges.empty() ? 0 : ranges.back().end;
  ranges.push_back({.begin = begin, .end = begin + bytes});
}

constexpr size_t pieces_in(size_t total, size_t piece) { return (total + piece - 1) / piece; }

// Tensors seen as one run of bytes, which fuses them without copying them together.
// On a rank that has joined, both pointers of a segment are null. Without `out` it gets no result.
class SegmentList {
 public:
  struct Segment {
    const std::byte* in;
    std::byte* out;
    Range range;
  };

  void append(const std::byte* in, std::byte* out, size_t bytes) {
    segments_.push_back({.in = in, .out = out, .range = {.begin = size(), .end = size() + bytes}});
  }
  void clear() { segments_.clear(); }
  size_t size() const { return segments_.empty() ? 0 : segments_.back().range.end; }
  const std::vector<Segment>& segments() const { return segments_; }

  // Calls visit(segment, offset in the segment, offset in the range, bytes) for each overlap.
  template <typename Visit>
  void for_each(Range range, Visit visit) const {
    auto segment = std::ranges::partition_point(
        segments_, [&](const Segment& s) { return s.range.end <= range.begin; });
    for (size_t at = range.begin; at < range.end; ++segment) {
      const size_t bytes = std::min(range.end, segment->range.end) - at;
      if (bytes != 0) visit(*segment, at - segment->range.begin, at - range.begin, bytes);
      at += bytes;
    }
  }

  // The memory of a range that lies in one segment. Both pointers are null otherwise.
  Segment contiguous(Range range) const {
    const auto segment = std::ranges::partition_point(
        segments_, [&](const Segment& s) { return s.range.end <= range.begin; });
    if (segment == segments_.end() || segment->range.end < range.end || segment->in == nullptr) {
      return {.in = nullptr, .out = nullptr, .range = range};
    }
    const size_t inside = range.begin - segment->range.begin;
    return {.in = segment->in + inside,
            .out = segment->out == nullptr ? nullptr : segment->out + inside,
            .range = range};
  }

  void read_input(Range range, std::byte* to) const {
    for_each(range, [to](const Segment& segment, size_t inside, size_t offset, size_t bytes) {
      if (segment.in != nullptr) copy_bytes(to + offset, segment.in + inside, bytes);
    });
  }
  void write_output(Range range, const std::byte* from) const {
    for_each(range, [from](const Segment& segment, size_t inside, size_t offset, size_t bytes) {
      if (segment.out != nullptr) copy_bytes(segment.out + inside, from + offset, bytes);
    });
  }
  void copy_through(Range range) const {
    for_each(range, [](const Segment& segment, size_t inside, size_t /*offset*/, size_t bytes) {
      copy_bytes(segment.out + inside, segment.in + inside, bytes);
    });
  }

 private:
  std::vector<Segment> segments_;
};

class GpuEvent;

enum class Kind : uint8_t {
  kAllreduce,
  kAllgather,
  kBroadcast,
  kAlltoall,
  kReducescatter,
  kBarrier,
  kJoin,
  // Only operations have the kinds from here on. See `runs_as`.
  kReduce,
  kGather,
  kScatter,
  kSend,
  kRecv,
};

// A reduce is a reducescatter in which the root gets all rows. A gather or scatter is an alltoall
// in which only the root receives or sends.
constexpr Kind runs_as(Kind kind) {
  if (kind == Kind::kGather || kind == Kind::kScatter) return Kind::kAlltoall;
  return kind == Kind::kReduce ? Kind::kReducescatter : kind;
}

constexpr bool reduces(Kind kind) {
  return kind == Kind::kAllreduce || runs_as(kind) == Kind::kReducescatter;
}
constexpr bool has_root(Kind kind) { return kind == Kind::kBroadcast || runs_as(kind) != kind; }
constexpr bool is_message(Kind kind) { return kind >= Kind::kSend; }

// A member's rows in a reducescatter. The first get one more when the rows do not divide evenly.
constexpr size_t scattered_rows(size_t rows, size_t members, size_t member) {
  return (rows / members) + (member < rows % members ? 1 : 0);
}

// The bytes of those rows.
constexpr Range scattered_range(size_t rows, size_t row_bytes, size_t members, size_t member) {
  const size_t first = (member * (rows / members)) + std::min(member, rows % members);
  return {.begin = first * row_bytes,
          .end = (first + scattered_rows(rows, members, member)) * row_bytes};
}

// One movement of data that all members have agreed on. It serves one tensor of an Operation or,
// for allreduce and broadcast, several that are fused. The other kinds have one segment.
struct Collective {
  Kind kind = Kind::kAllreduce;
  SegmentList data;
  Reduction reduction;
  size_t root = 0;
  // By member, whether it has joined and so has no input. Empty if none has.
  std::vector<bool> absent;
  // By member: the part of the input meant for it (alltoall, reducescatter), and the part of the
  // output that comes from it (alltoall, allgather). The latter may lie apart and in any order,
  // and an allgather's input may be its own part.
  std::vector<Range> outgoing;
  std::vector<Range> incoming;
  // The most bytes that any member has for any other, which sets the number of steps.
  size_t longest = 0;
  // Every member can reach every other's tensor where it lies. Such a collective is never fused.
  bool shared = false;
  // What each member's Backend::offer gave, in order, if that came with the round.
  Bytes offers;
  // On a broadcast's root: how far Backend::write_ahead came.
  size_t written_ahead = 0;
  // Of the tensors that were queued with these, which have had to share the caches. Only a hint.
  size_t burst_bytes = 0;
  // The tensors are in GPU memory, and may be touched once these events have arrived. A member
  // that has joined has none.
  bool on_gpu = false;
  std::vector<std::shared_ptr<GpuEvent>> ready;
  // A member has other process sets, so it needs a place in the LaunchOrder.
  bool is_ordered = false;

  // As new, but for the memory that it has allocated.
  void clear() {
    kind = Kind::kAllreduce;
    data.clear();
    reduction = {};
    root = longest = written_ahead = burst_bytes = 0;
    absent.clear();
    outgoing.clear();
    incoming.clear();
    shared = on_gpu = is_ordered = false;
    offers.clear();
    ready.clear();
  }
  bool contributes(size_t member) const { return absent.empty() || !absent[member]; }
};

}  // namespace hvd
