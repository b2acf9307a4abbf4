#pragma once

#include <cstddef>
#include <memory>

#include "common/descriptor.h"
#include "common/doorbell.h"

namespace hvd {

// A mapped part of the arena. Its pages start as zeros and cost nothing until they are touched.
class ShmRegion {
 public:
  ShmRegion(int fd, size_t offset, size_t bytes, size_t users);
  ShmRegion(const ShmRegion&) = delete;
  ShmRegion& operator=(const ShmRegion&) = delete;
  // The last of the users to let go returns the pages to the system.
  ~ShmRegion();

  static size_t footprint(size_t bytes);
  std::byte* data() const { return base_ + kHeaderBytes; }

 private:
  static constexpr size_t kHeaderBytes = 4096;

  std::byte* base_;
  size_t mapped_bytes_;
  size_t users_;
};

// One memfd that all ranks of a host share. It has no name, so it vanishes with the last of them.
class ShmArena {
 public:
  ShmArena(Descriptor memfd, size_t ranks);

  // Every rank reserves the same sizes in the same order, and so computes the same offsets.
  size_t reserve(size_t bytes);
  // Any one rank may call this, and tell the others. None may call `reserve` after that.
  size_t reserve_alone(size_t bytes);
  std::unique_ptr<ShmRegion> map(size_t offset, size_t bytes, size_t users) const;
  Doorbell& doorbell(size_t rank) const;

 private:
  Descriptor memfd_;
  size_t end_ = 0;
  size_t ranks_;
  std::unique_ptr<ShmRegion> doorbells_;  // and after them, the bytes reserved alone
};

}  // namespace hvd
