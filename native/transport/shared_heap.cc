#include "transport/shared_heap.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/sysinfo.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <new>

#include "transport/bytes.h"

namespace hvd {
namespace {

// The kernel does not check a shared mapping against the memory that it has.
size_t memory_and_swap() {
  struct sysinfo machine{};
  sysinfo(&machine);
  return (machine.totalram + machine.totalswap) * machine.mem_unit;
}

}  // namespace

SharedHeap::SharedHeap() : memfd_(memfd_create("hvdlib-heap", MFD_CLOEXEC)) {}

std::byte* SharedHeap::allocate(size_t bytes) {
  if (bytes > memory_and_swap()) throw std::bad_alloc();
  bytes = round_up(std::max(bytes, size_t{1}), static_cast<size_t>(getpagesize()));
  const std::scoped_lock lock(mutex_);
  const Extent extent{.offset = take_extent(bytes), .bytes = bytes};
  void* const block = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd(),
                           static_cast<off_t>(extent.offset));
  if (block == MAP_FAILED) {
    return_extent(extent);
    throw std::bad_alloc();
  }
  blocks_.emplace(static_cast<std::byte*>(block), extent);
  return static_cast<std::byte*>(block);
}

void SharedHeap::release(std::byte* block) {
  if (inherited()) return;
  const std::scoped_lock lock(mutex_);
  const Extent extent = blocks_.extract(block).mapped();
  madvise(block, extent.bytes, MADV_REMOVE);
  munmap(block, extent.bytes);
  return_extent(extent);
}

std::optional<size_t> SharedHeap::offset_of(const std::byte* data, size_t bytes) const {
  const std::scoped_lock lock(mutex_);
  const auto after = blocks_.upper_bound(data);
  if (after == blocks_.begin()) return std::nullopt;
  const auto& [start, extent] = *std::prev(after);
  const size_t inside = reinterpret_cast<uintptr_t>(data) - reinterpret_cast<uintptr_t>(start);
  if (inside + bytes > extent.bytes) return std::nullopt;
  return extent.offset + inside;
}

// The file never shrinks, so a peer that reads a freed block finds zeros and does not fault.
size_t SharedHeap::take_extent(size_t bytes) {
  const auto gap = std::ranges::find_if(gaps_, [bytes](auto& g) { return g.second >= bytes; });
  if (gap == gaps_.end()) {
    if (ftruncate(fd(), static_cast<off_t>(file_bytes_ + bytes)) != 0) throw std::bad_alloc();
    return std::exchange(file_bytes_, file_bytes_ + bytes);
  }
  const auto [offset, available] = *gap;
  gaps_.erase(gap);
  if (available > bytes) gaps_.emplace(offset + bytes, available - bytes);
  return offset;
}

void SharedHeap::return_extent(Extent extent) {
  if (const auto next = gaps_.extract(extent.offset + extent.bytes)) extent.bytes += next.mapped();
  const auto gap = gaps_.emplace(extent.offset, extent.bytes).first;
  if (gap == gaps_.begin()) return;
  auto& [offset, bytes] = *std::prev(gap);
  if (offset + bytes != extent.offset) return;
  bytes += extent.bytes;
  gaps_.erase(gap);
}

PeerHeap::~PeerHeap() {
  if (base_ != nullptr) munmap(base_, mapped_bytes_);
}

const std::byte* PeerHeap::view(size_t offset, size_t bytes) {
  if (offset + bytes > mapped_bytes_) {
    const size_t wanted = std::bit_ceil(offset + bytes);
    // Not mremap, which ThreadSanitizer does not follow.
    void* const base = mmap(nullptr, wanted, PROT_READ, MAP_SHARED, memfd_.get(), 0);
    if (base == MAP_FAILED) throw_errno("cannot map a peer's shared tensors");
    if (base_ != nullptr) munmap(base_, mapped_bytes_);
    madvise(base, wanted, MADV_DONTFORK);
    base_ = base;
    mapped_bytes_ = wanted;
  }
  return static_cast<const std::byte*>(base_) + offset;
}

}  // namespace hvd
