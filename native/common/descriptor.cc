#include "common/descriptor.h"

#include <fcntl.h>
#include <pthread.h>
#include <unistd.h>

#include <cerrno>
#include <mutex>
#include <set>
#include <system_error>

namespace hvd {
namespace {

struct OpenDescriptors {
  std::mutex mutex;
  std::set<int> fds;
  uint32_t fork_depth = 0;  // written only in a child, which has one thread
};

OpenDescriptors& open_descriptors() {
  // Never destroyed: a fork handler cannot be removed.
  static OpenDescriptors* const instance = [] {
    pthread_atfork([] { open_descriptors().mutex.lock(); },
                   [] { open_descriptors().mutex.unlock(); },
                   [] {
                     OpenDescriptors& open = open_descriptors();
                     for (const int fd : open.fds) close(fd);
                     open.fds.clear();
                     ++open.fork_depth;
                     open.mutex.unlock();
                   });
    return new OpenDescriptors;
  }();
  return *instance;
}

constexpr int kFirstOrdinary = STDERR_FILENO + 1;

// Where a standard stream is closed, whatever is printed would go to the next file that is opened.
int above_standard_streams(int fd) {
  if (fd < 0 || fd >= kFirstOrdinary) return fd;
  const int moved = fcntl(fd, F_DUPFD_CLOEXEC, kFirstOrdinary);
  const int error = errno;
  close(fd);
  errno = error;
  return moved;
}

}  // namespace

Descriptor::Descriptor(int fd) : fd_(above_standard_streams(fd)) {
  if (fd_ < 0) throw_errno("cannot open a descriptor");
  OpenDescriptors& open = open_descriptors();
  const std::scoped_lock lock(open.mutex);
  open.fds.insert(fd_);
}

Descriptor::~Descriptor() {
  if (fd_ < 0) return;
  OpenDescriptors& open = open_descriptors();
  const std::scoped_lock lock(open.mutex);
  if (open.fds.erase(fd_) != 0) close(fd_);
}

Descriptor Descriptor::duplicate(int fd) {
  return Descriptor(fcntl(fd, F_DUPFD_CLOEXEC, kFirstOrdinary));
}

uint32_t fork_depth() { return open_descriptors().fork_depth; }

void throw_errno(const char* what) {
  throw std::system_error(errno, std::generic_category(), what);
}

}  // namespace hvd
