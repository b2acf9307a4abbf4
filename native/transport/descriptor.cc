#include "transport/descriptor.h"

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

}  // namespace

Descriptor::Descriptor(int fd) : fd_(fd) {
  if (fd < 0) throw_errno("cannot open a descriptor");
  OpenDescriptors& open = open_descriptors();
  const std::scoped_lock lock(open.mutex);
  open.fds.insert(fd);
}

Descriptor::~Descriptor() {
  if (fd_ < 0) return;
  OpenDescriptors& open = open_descriptors();
  const std::scoped_lock lock(open.mutex);
  if (open.fds.erase(fd_) != 0) close(fd_);
}

Descriptor Descriptor::duplicate(int fd) { return Descriptor(fcntl(fd, F_DUPFD_CLOEXEC, 0)); }

uint32_t fork_depth() { return open_descriptors().fork_depth; }

void throw_errno(const char* what) {
  throw std::system_error(errno, std::generic_category(), what);
}

}  // namespace hvd
