#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "algorithms/collective.h"
#include "algorithms/task.h"
#include "transport/shm/shared_heap.h"

namespace hvd {

struct Heaps {
  std::shared_ptr<SharedHeap> own;
  std::vector<std::shared_ptr<PeerHeap>> peers;  // by member; null for this one
};

// Allreduces of one tensor whose input and output lie in the shared heap, on every member.
class ZeroCopy {
 public:
  // `revoked` is in the set's shared memory.
  ZeroCopy(DataChannel& channel, Heaps heaps, std::atomic<bool>& revoked, const Kernels& kernels)
      : channel_(channel), heaps_(std::move(heaps)), revoked_(revoked), kernels_(kernels) {}

  // As in Backend. One tensor at most is on offer.
  bool shares(ByteView memory) const;
  ByteView offer(const std::byte* in, std::span<std::byte> out);
  void retract() { offered_ = {}; }
  void abandon();

  Task allreduce(const Collective& collective);

 private:
  struct Offer {
    static constexpr size_t kNone = SIZE_MAX;
    size_t in = kNone;
    size_t out = kNone;
    uint32_t head = 0;
    uint32_t tail = 0;
  };

  Range whole_pages(size_t bytes) const;
  void reduce_piece(const Collective& collective, Range piece, std::byte* buffer);
  bool is_still_offered() const;

  DataChannel& channel_;
  Heaps heaps_;
  std::atomic<bool>& revoked_;
  const Kernels& kernels_;
  Offer own_;
  std::span<std::byte> offered_;  // what the peers may be writing to

  // Kept between collectives only to save allocations.
  std::vector<Offer> offers_;  // by member
  std::vector<const std::byte*> sources_;
  std::vector<Copy> copies_;
};

}  // namespace hvd
