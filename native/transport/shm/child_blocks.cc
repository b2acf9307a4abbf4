#include "transport/shm/child_blocks.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <utility>

namespace hvd {

ChildBlocks::ChildBlocks(std::vector<std::byte*> blocks)
    : memfd_(memfd_create("hvdlib-fork", MFD_CLOEXEC | MFD_ALLOW_SEALING)),
      blocks_(std::move(blocks)),
      held_(blocks_.size()) {
  if (ftruncate(memfd_.get(), static_cast<off_t>(held_)) != 0) throw_errno("cannot size a memfd");
  void* const flags = mmap(nullptr, held_, PROT_READ | PROT_WRITE, MAP_SHARED, memfd_.get(), 0);
  if (flags == MAP_FAILED) throw_errno("cannot map a memfd");
  flags_ = static_cast<std::byte*>(flags);
}

void ChildBlocks::unmap_flags() { munmap(std::exchange(flags_, nullptr), blocks_.size()); }

std::vector<std::byte*> ChildBlocks::take_if_ended() {
  if (fcntl(memfd_.get(), F_ADD_SEALS, F_SEAL_WRITE) != 0) return {};
  held_ = 0;
  std::erase(blocks_, nullptr);
  return std::exchange(blocks_, {});
}

std::vector<std::byte*> ChildBlocks::take_flagged() {
  std::vector<std::byte> flags(blocks_.size());
  if (pread(memfd_.get(), flags.data(), flags.size(), 0) < 0) return {};
  std::vector<std::byte*> taken;
  for (size_t index = 0; index < flags.size(); ++index) {
    if (flags[index] == std::byte{0} || blocks_[index] == nullptr) continue;
    taken.push_back(std::exchange(blocks_[index], nullptr));
  }
  held_ -= taken.size();
  return taken;
}

}  // namespace hvd
