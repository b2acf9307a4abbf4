#pragma once

#include <cstddef>
#include <memory>

namespace hvd {

struct FreeResult {
  void operator()(std::byte* memory) const;
};

// Holds what allgather or alltoall returns. Any thread may allocate or free it.
using ResultMemory = std::unique_ptr<std::byte, FreeResult>;

ResultMemory allocate_result(size_t bytes);

// A freed result is kept for reuse only while one of these exists, so none is after a shutdown.
class SpareResultUser {
 public:
  SpareResultUser();
  SpareResultUser(const SpareResultUser&) = delete;
  SpareResultUser& operator=(const SpareResultUser&) = delete;
  ~SpareResultUser();
};

}  // namespace hvd
