#pragma once

#include <sys/types.h>

#include <memory>
#include <vector>

#include "algorithms/direct_allreduce.h"
#include "backends/backend.h"
#include "transport/shm_arena.h"

namespace hvd {

// These must be equal on all ranks.
struct ShmTuning {
  size_t chunk_bytes;          // staged by one member in one step
  size_t pull_threshold;       // tensors of this size are read from the peers' memory; 0 for never
  bool measure_paths = false;  // read the peers' tensors only while that proves faster
};

// The shared memory of a job on one host, and the source of its process sets' backends.
class ShmHost {
 public:
  // `pids` are by rank, as this process sees them, and so are the peers' heaps.
  ShmHost(Descriptor memfd, size_t rank, std::vector<pid_t> pids, ShmTuning tuning,
          const Kernels& kernels, Heaps heaps = {});

  // Every rank of the job calls this for every set, in the same order. Null for a non-member.
  std::unique_ptr<Backend> open(const std::vector<int>& ranks);
  // The peers ring it after each step. The pointer keeps the memory mapped.
  std::shared_ptr<Doorbell> doorbell() const { return {arena_, &arena_->doorbell(rank_)}; }

 private:
  std::shared_ptr<ShmArena> arena_;
  size_t rank_;
  std::vector<pid_t> pids_;
  ShmTuning tuning_;
  const Kernels& kernels_;
  Heaps heaps_;
};

}  // namespace hvd
