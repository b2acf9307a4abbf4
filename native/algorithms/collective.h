#pragma once

#include <cstdint>
#include <vector>

#include "algorithms/stream.h"
#include "kernels/reduce.h"

namespace hvd {

class GpuEvent;

enum class Kind : uint8_t {
  kAllreduce,
  kAllgather,
  kBroadcast,
  kAlltoall,
  kReducescatter,
  kBarrier,
  kJoin,
};

// One movement of data that all members have agreed on. Only allreduce and broadcast are fused;
// the other kinds have one segment.
struct Job {
  Kind kind = Kind::kAllreduce;
  Stream data;
  Reduction reduction;
  size_t root = 0;
  // By member, whether it has joined and so has no input. Empty if none has.
  std::vector<bool> absent;
  // By member: the part of the input meant for it (alltoall, reducescatter), and the part of the
  // output that comes from it (alltoall, allgather).
  std::vector<Range> outgoing;
  std::vector<Range> incoming;
  // The most bytes that any member has for any other, which sets the number of steps.
  size_t longest = 0;
  // Every member can read every other's tensor where it lies. Such a job is never fused.
  bool shared = false;
  // The tensors are in GPU memory, and may be touched once these events have arrived. A member
  // that has joined has none.
  bool on_gpu = false;
  std::vector<GpuEvent*> ready;

  bool contributes(size_t member) const { return absent.empty() || !absent[member]; }
};

}  // namespace hvd
