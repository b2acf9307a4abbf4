#pragma once

#include <cstddef>
#include <map>
#include <mutex>
#include <optional>
#include <vector>

#include "transport/descriptor.h"

namespace hvd {

// Memory for tensors that peers can read without a copy. It is one memfd for the whole process, so
// its blocks outlive a job, and the peers of each new job only need that one descriptor.
// Any thread may call it.
class SharedHeap {
 public:
  SharedHeap();

  std::byte* allocate(size_t bytes);
  void release(std::byte* block);
  // Where the range lies in the file, if it is within one block.
  std::optional<size_t> offset_of(const std::byte* data, size_t bytes) const;

  int fd() const { return memfd_.get(); }
  // True in a forked child, whose blocks are still its parent's.
  bool inherited() const { return fork_depth() != fork_depth_; }

 private:
  struct Extent {
    size_t offset;
    size_t bytes;
  };

  size_t take_extent(size_t bytes);
  void return_extent(Extent extent);

  const uint32_t fork_depth_ = fork_depth();
  const Descriptor memfd_;
  mutable std::mutex mutex_;  // guards the rest
  std::map<const std::byte*, Extent> blocks_;
  std::map<size_t, size_t> gaps_;  // offset to bytes; no two touch
  size_t file_bytes_ = 0;
};

// A peer's heap, mapped read-only and as far as it has been needed.
class PeerHeap {
 public:
  explicit PeerHeap(Descriptor memfd) : memfd_(std::move(memfd)) {}
  PeerHeap(const PeerHeap&) = delete;
  PeerHeap& operator=(const PeerHeap&) = delete;
  ~PeerHeap();

  // Valid until the next call.
  const std::byte* view(size_t offset, size_t bytes);

 private:
  Descriptor memfd_;
  void* base_ = nullptr;
  size_t mapped_bytes_ = 0;
};

}  // namespace hvd
