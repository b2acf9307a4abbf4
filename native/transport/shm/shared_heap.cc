#include "transport/shm/shared_heap.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/sysinfo.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <new>
#include <set>
#include <stdexcept>
#include <system_error>
#include <thread>
#include <utility>

#include "common/bytes.h"
#include "common/thread.h"

namespace hvd {
namespace {

size_t page_bytes() { return static_cast<size_t>(getpagesize()); }

void require_or_end(bool moved) {
  if (moved) return;
  std::perror("hvdlib: cannot move an hvdlib.empty array out of its peers' reach after a failure");
  std::abort();
}

// The kernel does not check a shared mapping against the memory that it has.
size_t memory_and_swap() {
  struct sysinfo machine{};
  sysinfo(&machine);
  return (machine.totalram + machine.totalswap) * machine.mem_unit;
}

}  // namespace

// The heaps of this process. Their locks nest inside its own.
class SharedHeap::All {
 public:
  static All& instance() {
    static All* const all = new All;  // never destroyed: a fork handler cannot be removed
    return *all;
  }

  void add(SharedHeap& heap) {
    const std::scoped_lock lock(mutex_);
    heaps_.insert(&heap);
  }
  void remove(SharedHeap& heap) {
    const std::scoped_lock lock(mutex_);
    heaps_.erase(&heap);
  }

  // Nothing signals a child's end, so a thread looks for it while blocks are kept for children.
  void start_collector() {
    const std::scoped_lock lock(mutex_);
    if (collecting_) return;
    try {
      start_thread("hvdlib-heap", [this] { run_collector(); }).detach();
      collecting_ = true;
    } catch (const std::system_error&) {
      collecting_ = false;  // the heap's next call collects them instead
    }
  }

 private:
  // A heap has a Descriptor before it gets here, so these handlers run outside of that class's.
  All() {
    pthread_atfork([] { instance().lock_for_fork(); },
                   [] { instance().unlock_after(&SharedHeap::after_fork_in_parent); },
                   [] {
                     instance().collecting_ = false;
                     instance().unlock_after(&SharedHeap::after_fork_in_child);
                   });
  }

  void lock_for_fork() {
    mutex_.lock();
    for (SharedHeap* const heap : heaps_) {
      heap->mutex_.lock();
      heap->before_fork();
    }
  }

  void unlock_after(void (SharedHeap::*step)()) {
    for (SharedHeap* const heap : heaps_) {
      (heap->*step)();
      heap->mutex_.unlock();
    }
    mutex_.unlock();
  }

  void run_collector() {
    while (true) {
      std::this_thread::sleep_for(std::chrono::milliseconds(50));
      const std::scoped_lock lock(mutex_);
      collecting_ = false;
      for (SharedHeap* const heap : heaps_) {
        const std::scoped_lock heap_lock(heap->mutex_);
        heap->collect(&ChildBlocks::take_if_ended);
        heap->collect(&ChildBlocks::take_flagged);
        collecting_ |= heap->kept_for_children_ != 0;
      }
      if (!collecting_) return;
    }
  }

  std::mutex mutex_;  // guards the rest
  std::set<SharedHeap*> heaps_;
  bool collecting_ = false;
};

SharedHeap::SharedHeap() : memfd_(memfd_create("hvdlib-heap", MFD_CLOEXEC)) {
  All::instance().add(*this);
}

SharedHeap::~SharedHeap() { All::instance().remove(*this); }

std::byte* SharedHeap::allocate(size_t bytes) {
  if (bytes > memory_and_swap()) throw std::bad_alloc();
  const size_t used = std::exchange(bytes, round_up(std::max(bytes, size_t{1}), page_bytes()));
  const std::scoped_lock lock(mutex_);
  if (kept_for_children_ != 0) collect(&ChildBlocks::take_if_ended);
  const std::optional<size_t> range = take_range(bytes);
  if (!range) throw std::bad_alloc();
  const size_t offset = *range;
  void* const block =
      mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd(), static_cast<off_t>(offset));
  if (block == MAP_FAILED) {
    gaps_.add(offset, bytes);
    throw std::bad_alloc();
  }
  blocks_.emplace(static_cast<std::byte*>(block),
                  Block{.offset = offset, .bytes = bytes, .used = used, .moved = {}});
  return static_cast<std::byte*>(block);
}

void SharedHeap::release(std::byte* block) {
  {
    const std::scoped_lock lock(mutex_);
    const auto found = blocks_.find(block);
    if (found->second.children != 0) collect(&ChildBlocks::take_if_ended);
    if (found->second.children == 0) {
      discard(found);
      return;
    }
    found->second.released = true;
    ++kept_for_children_;
  }
  All::instance().start_collector();
}

SharedHeap::Blocks::iterator SharedHeap::block_of(const std::byte* data, size_t bytes) {
  const auto after = blocks_.upper_bound(data);
  if (after == blocks_.begin()) return blocks_.end();
  const auto& [start, block] = *std::prev(after);
  const size_t inside = reinterpret_cast<uintptr_t>(data) - reinterpret_cast<uintptr_t>(start);
  return block.released || inside + bytes > block.bytes ? blocks_.end() : std::prev(after);
}

std::optional<SharedHeap::Location> SharedHeap::locate_in(const Block& block, size_t begin,
                                                          size_t end) {
  Extent extent{.begin = 0, .end = block.bytes, .offset = block.offset};
  for (const Extent& moved : block.moved) {
    if (moved.begin < end && begin < moved.end) extent = moved;
  }
  if (!extent.offset || begin < extent.begin || end > extent.end) return std::nullopt;
  return Location{.offset = *extent.offset + (begin - extent.begin),
                  .head = round_up(begin, page_bytes()) - begin,
                  .tail = end >= block.used ? 0 : end % page_bytes()};
}

std::optional<SharedHeap::Location> SharedHeap::locate(const std::byte* data, size_t bytes) {
  const std::scoped_lock lock(mutex_);
  const auto found = block_of(data, bytes);
  if (found == blocks_.end()) return std::nullopt;
  const auto& [start, block] = *found;
  if (block.children != 0) collect(&ChildBlocks::take_if_ended);
  if (block.children != 0) return std::nullopt;
  const auto begin = static_cast<size_t>(data - start);
  return locate_in(block, begin, begin + bytes);
}

// The old pages are read back through the file, so the data never takes twice its memory. Their
// offsets are not used again.
void SharedHeap::detach(std::byte* data, size_t bytes) {
  constexpr size_t kPiece = size_t{4} << 20;
  const std::scoped_lock lock(mutex_);
  auto& [start, block] = *block_of(data, bytes);
  const auto inside = static_cast<size_t>(data - start);
  const std::optional<Location> located = locate_in(block, inside, inside + bytes);
  if (!located) throw std::logic_error("a tensor that was not located cannot be detached");
  const Location old = *located;
  if (old.head + old.tail >= bytes) return;
  const size_t begin = inside + old.head;
  const size_t length = round_up(bytes - old.head - old.tail, page_bytes());
  const std::optional<size_t> offset = take_range(length);
  require_or_end(mmap(start + begin, length, PROT_READ | PROT_WRITE,
                      MAP_SHARED | MAP_FIXED | (offset ? 0 : MAP_ANONYMOUS), offset ? fd() : -1,
                      static_cast<off_t>(offset.value_or(0))) != MAP_FAILED);
  block.moved.push_back({.begin = begin, .end = begin + length, .offset = offset});
  for (size_t at = 0; at < length;) {
    const auto from = static_cast<off_t>(old.offset + old.head + at);
    const ssize_t got = pread(fd(), start + begin + at, std::min(kPiece, length - at), from);
    require_or_end(got > 0);
    // A child that was forked during the collective keeps the old pages.
    if (block.children == 0) fallocate(fd(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, from, got);
    at += static_cast<size_t>(got);
  }
}

// The file never shrinks, so a peer that reads a freed block finds zeros and does not fault.
std::optional<size_t> SharedHeap::take_range(size_t bytes) {
  if (const std::optional<size_t> offset = gaps_.take(bytes)) return offset;
  if (ftruncate(fd(), static_cast<off_t>(file_bytes_ + bytes)) != 0) return std::nullopt;
  return std::exchange(file_bytes_, file_bytes_ + bytes);
}

// Neither this process nor any that it has forked uses the block.
void SharedHeap::discard(Blocks::iterator block) {
  const auto& [start, state] = *block;
  if (!inherited()) {
    madvise(start, state.bytes, MADV_REMOVE);
    if (state.moved.empty()) gaps_.add(state.offset, state.bytes);
  }
  munmap(start, state.bytes);
  if (state.flag != nullptr) *state.flag = std::byte{1};
  blocks_.erase(block);
}

void SharedHeap::collect(std::vector<std::byte*> (ChildBlocks::*take)()) {
  for (ChildBlocks& child : children_) {
    for (std::byte* const start : (child.*take)()) {
      const auto block = blocks_.find(start);
      if (--block->second.children != 0 || !block->second.released) continue;
      --kept_for_children_;
      discard(block);
    }
  }
  std::erase_if(children_, [](const ChildBlocks& child) { return child.empty(); });
}

void SharedHeap::before_fork() {
  collect(&ChildBlocks::take_if_ended);
  std::vector<std::byte*> in_use;
  for (auto& [start, block] : blocks_) {
    if (block.released) continue;
    ++block.children;
    in_use.push_back(start);
  }
  if (in_use.empty()) return;
  try {
    forking_child_.emplace(std::move(in_use));
  } catch (const std::system_error&) {
    forking_child_.reset();  // with no way to follow the child, its blocks are kept for good
  }
}

void SharedHeap::after_fork_in_parent() {
  if (!forking_child_) return;
  forking_child_->unmap_flags();
  children_.push_back(std::move(*forking_child_));
  forking_child_.reset();
}

// The flags of earlier generations stay mapped, so that this process still counts for them if its
// parent ends first.
void SharedHeap::after_fork_in_child() {
  std::byte* flag = forking_child_ ? forking_child_->flags() : nullptr;
  for (auto next = blocks_.begin(); next != blocks_.end();) {
    auto& [start, block] = *next;
    if (block.released) {
      munmap(start, block.bytes);
      next = blocks_.erase(next);
      continue;
    }
    block.children = 0;
    block.flag = flag == nullptr ? nullptr : flag++;
    ++next;
  }
  forking_child_.reset();
  children_.clear();
  kept_for_children_ = 0;
}

PeerHeap::~PeerHeap() {
  if (base_ != nullptr) munmap(base_, mapped_bytes_);
}

std::byte* PeerHeap::view(size_t offset, size_t bytes) {
  if (offset + bytes > mapped_bytes_) {
    const size_t wanted = std::bit_ceil(offset + bytes);
    // Not mremap, which ThreadSanitizer does not follow.
    void* const base = mmap(nullptr, wanted, PROT_READ | PROT_WRITE, MAP_SHARED, memfd_.get(), 0);
    if (base == MAP_FAILED) throw_errno("cannot map a peer's shared tensors");
    if (base_ != nullptr) munmap(base_, mapped_bytes_);
    madvise(base, wanted, MADV_DONTFORK);
    base_ = base;
    mapped_bytes_ = wanted;
  }
  return static_cast<std::byte*>(base_) + offset;
}

}  // namespace hvd
