#pragma once

#include <cstdint>
#include <utility>

namespace hvd {

// Owns a file descriptor, which is never 0, 1 or 2. A forked child closes all of them at once: a
// copy of a socket that lived on in a DataLoader worker would keep its dead parent looking alive.
class Descriptor {
 public:
  Descriptor() = default;
  explicit Descriptor(int fd);
  Descriptor(Descriptor&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~Descriptor();

  static Descriptor duplicate(int fd);

  int get() const { return fd_; }
  explicit operator bool() const { return fd_ >= 0; }

 private:
  int fd_ = -1;
};

// Grows by one in each forked child. An object that sees it change has lost its threads,
// descriptors and mappings, and must be neither used nor destroyed.
uint32_t fork_depth();

[[noreturn]] void throw_errno(const char* what);

}  // namespace hvd
