#include "transport/shm/arena.h"

#include <fcntl.h>
#include <sys/mman.h>

#include <atomic>
#include <cerrno>

#include "common/bytes.h"

namespace hvd {

size_t ShmRegion::footprint(size_t bytes) {
  constexpr size_t kLargestPage = 65536;
  return round_up(kHeaderBytes + bytes, kLargestPage);
}

ShmRegion::ShmRegion(int fd, size_t offset, size_t bytes, size_t users)
    : mapped_bytes_(footprint(bytes)), users_(users) {
  // Unlike ftruncate, this cannot shrink the file under a rank that is further ahead.
  while (fallocate(fd, 0, static_cast<off_t>(offset + mapped_bytes_ - 1), 1) != 0) {
    if (errno != EINTR) throw_errno("cannot grow the shared memory");
  }
  void* const base = mmap(nullptr, mapped_bytes_, PROT_READ | PROT_WRITE, MAP_SHARED, fd,
                          static_cast<off_t>(offset));
  if (base == MAP_FAILED) throw_errno("cannot map the shared memory");
  madvise(base, mapped_bytes_, MADV_DONTFORK);
  base_ = static_cast<std::byte*>(base);
}

ShmRegion::~ShmRegion() {
  auto& released = *reinterpret_cast<std::atomic<size_t>*>(base_);
  if (released.fetch_add(1) + 1 == users_) madvise(base_, mapped_bytes_, MADV_REMOVE);
  munmap(base_, mapped_bytes_);
}

ShmArena::ShmArena(Descriptor memfd, size_t ranks) : memfd_(std::move(memfd)), ranks_(ranks) {
  const size_t bytes = (ranks * sizeof(Doorbell)) + sizeof(std::atomic<size_t>);
  doorbells_ = map(reserve(bytes), bytes, ranks);
}

size_t ShmArena::reserve(size_t bytes) {
  return std::exchange(end_, end_ + ShmRegion::footprint(bytes));
}

size_t ShmArena::reserve_alone(size_t bytes) {
  std::byte* const reserved = doorbells_->data() + (ranks_ * sizeof(Doorbell));
  return end_ +
         reinterpret_cast<std::atomic<size_t>*>(reserved)->fetch_add(ShmRegion::footprint(bytes));
}

std::unique_ptr<ShmRegion> ShmArena::map(size_t offset, size_t bytes, size_t users) const {
  return std::make_unique<ShmRegion>(memfd_.get(), offset, bytes, users);
}

Doorbell& ShmArena::doorbell(size_t rank) const {
  return reinterpret_cast<Doorbell*>(doorbells_->data())[rank];
}

}  // namespace hvd
