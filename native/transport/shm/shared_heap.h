#pragma once

#include <cstddef>
#include <map>
#include <mutex>
#include <optional>
#include <vector>

#include "common/descriptor.h"
#include "transport/shm/child_blocks.h"
#include "transport/shm/gap_list.h"

namespace hvd {

// Memory for tensors that peers can read and write without a copy. It is one memfd for the whole
// process, so its blocks outlive a job, and the peers of each new job only need that one
// descriptor.
//
// A forked child shares the blocks that were in use at the fork. A block's pages are freed, and its
// range reused, only once this process and every such child are done with it.
// Any thread may call it.
class SharedHeap {
 public:
  SharedHeap();
  SharedHeap(const SharedHeap&) = delete;
  SharedHeap& operator=(const SharedHeap&) = delete;
  ~SharedHeap();

  // Not for an inherited heap.
  std::byte* allocate(size_t bytes);
  void release(std::byte* block);

  // Pages can be taken back from a peer only whole. So it must leave alone the `head` and `tail`
  // bytes at the ends of a range, whose pages also hold other data.
  struct Location {
    size_t offset;  // in the file
    size_t head;
    size_t tail;
  };
  // Null unless the range is within one block and one stretch of the file, and no forked child
  // shares it: `detach` could not take the child along.
  std::optional<Location> locate(const std::byte* data, size_t bytes);
  // Moves a range that was located, but for its head and tail, onto fresh pages at the same
  // address. Whatever a peer then writes at the old offsets reaches nobody. If the kernel has no
  // mapping to give, nothing can make the memory safe, and it ends the process.
  void detach(std::byte* data, size_t bytes);

  int fd() const { return memfd_.get(); }
  // True in a forked child, whose blocks are still its parent's.
  bool inherited() const { return fork_depth() != fork_depth_; }

 private:
  class All;
  struct Extent {
    size_t begin;  // in the block
    size_t end;
    std::optional<size_t> offset;  // in the file, unless that could not grow
  };
  struct Block {
    size_t offset = 0;
    size_t bytes = 0;
    size_t used = 0;            // the bytes that were asked for
    std::vector<Extent> moved;  // by `detach`; the latest counts
    bool released = false;      // by this process
    size_t children = 0;        // that may still use it
    std::byte* flag = nullptr;  // tells the parent, if the block is inherited
  };
  using Blocks = std::map<std::byte*, Block, std::less<>>;

  // These need mutex_.
  Blocks::iterator block_of(const std::byte* data, size_t bytes);
  static std::optional<Location> locate_in(const Block& block, size_t begin, size_t end);
  std::optional<size_t> take_range(size_t bytes);
  void discard(Blocks::iterator block);
  void collect(std::vector<std::byte*> (ChildBlocks::*take)());
  void before_fork();
  void after_fork_in_parent();
  void after_fork_in_child();

  const uint32_t fork_depth_ = fork_depth();
  const Descriptor memfd_;
  std::mutex mutex_;  // guards the rest
  Blocks blocks_;
  GapList gaps_;
  size_t file_bytes_ = 0;
  std::vector<ChildBlocks> children_;
  std::optional<ChildBlocks> forking_child_;  // during a fork
  size_t kept_for_children_ = 0;              // blocks
};

// A peer's heap, mapped as far as it has been needed.
class PeerHeap {
 public:
  explicit PeerHeap(Descriptor memfd) : memfd_(std::move(memfd)) {}
  PeerHeap(const PeerHeap&) = delete;
  PeerHeap& operator=(const PeerHeap&) = delete;
  ~PeerHeap();

  // Valid until the next call.
  std::byte* view(size_t offset, size_t bytes);

 private:
  Descriptor memfd_;
  void* base_ = nullptr;
  size_t mapped_bytes_ = 0;
};

}  // namespace hvd
