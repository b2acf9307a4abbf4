#pragma once

#include <sys/types.h>

#include <memory>
#include <vector>

#include "algorithms/host/zero_copy.h"
#include "backends/backend.h"
#include "backends/network_backend.h"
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

  // Room for a set's members on this host, which then open it at the offset that this returns.
  // Every rank of the host calls it, in the same order, or else one member does so `alone`.
  size_t reserve(size_t members, bool alone);
  std::unique_ptr<Backend> open(size_t offset, const std::vector<int>& ranks) const;
  // For a set that spans hosts. `ranks` are its members on this one.
  HostChannels open_channels(size_t offset, const std::vector<int>& ranks) const;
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
