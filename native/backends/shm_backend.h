#pragma once

#include <sys/types.h>

#include <memory>
#include <vector>

#include "algorithms/host/zero_copy.h"
#include "backends/backend.h"
#include "transport/shm/arena.h"
#include "transport/shm/channel.h"

namespace hvd {

// These must be equal on all ranks.
struct ShmTuning {
  ShmSizes sizes;
  size_t cma_threshold;  // HVDLIB_PULL_THRESHOLD: CMA from this size on; 0 for never
};

// The shared memory of a job on one host, and the source of its process sets' backends.
class ShmResources {
 public:
  // `pids` are by rank, as this process sees them, and so are the peers' heaps.
  ShmResources(Descriptor memfd, size_t rank, std::vector<pid_t> pids, ShmTuning tuning,
               const Kernels& kernels, Heaps heaps = {});

  // Every rank of this host calls this for every set that lies on it, in the same order. Null for a
  // non-member.
  std::unique_ptr<Backend> open(const std::vector<int>& ranks);
  // For a set that spans hosts. Every rank of this host reserves room for the set's members on it,
  // in the same order, and those members then open it.
  size_t reserve_channel(size_t members);
  std::unique_ptr<DataChannel> open_channel(size_t offset, const std::vector<int>& ranks) const;
  // The peers ring it after each step. The pointer keeps the memory mapped.
  std::shared_ptr<Doorbell> doorbell() const { return {arena_, &arena_->doorbell(rank_)}; }

 private:
  ShmPeers peers_of(const std::vector<int>& ranks) const;

  std::shared_ptr<ShmArena> arena_;
  size_t rank_;
  std::vector<pid_t> pids_;
  ShmTuning tuning_;
  const Kernels& kernels_;
  Heaps heaps_;
};

}  // namespace hvd
