#pragma once

#include <cstddef>
#include <vector>

#include "common/descriptor.h"

namespace hvd {

// Tells a parent which of its heap's blocks a forked child may still use.
//
// The child inherits a mapping of a small memfd, with a flag for each block that it sets when it is
// done with that block. The kernel refuses to seal a memfd against writes while any such mapping
// exists. So the parent also learns when the child and all its descendants have exited or called
// exec, even if they were killed or have closed their descriptors.
class ChildBlocks {
 public:
  // Made just before the fork.
  explicit ChildBlocks(std::vector<std::byte*> blocks);

  // After the fork the child keeps these, in the order of the blocks, and the parent unmaps them.
  std::byte* flags() const { return flags_; }
  void unmap_flags();

  // Each block is returned once, by either. The first takes constant time while the child lives.
  std::vector<std::byte*> take_if_ended();
  std::vector<std::byte*> take_flagged();
  bool empty() const { return held_ == 0; }

 private:
  Descriptor memfd_;
  std::vector<std::byte*> blocks_;  // null once taken
  size_t held_;
  std::byte* flags_ = nullptr;
};

}  // namespace hvd
