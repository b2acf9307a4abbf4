// Fresh pages cost about as much as filling them, even huge ones. So the last large result to be
// freed is kept as a *spare* for the next of about its size. The kernel may take its pages back.

#include "engine/operations/result_memory.h"

#include <malloc.h>
#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstdlib>
#include <stdexcept>
#include <string>

namespace hvd {
namespace {

constexpr size_t kHugePage = size_t{2} << 20;
constexpr size_t kLarge = 2 * kHugePage;
// malloc may add up to a huge page to what was asked for.
constexpr size_t kLargestSpare = (size_t{128} << 20) + kHugePage;

std::atomic<std::byte*> spare{nullptr};
std::atomic<size_t> spare_users{0};

std::byte* take_spare(size_t bytes) {
  std::byte* const memory = spare.exchange(nullptr);
  const size_t size = malloc_usable_size(memory);
  if (bytes <= size && size - bytes <= (bytes / 8) + kHugePage) return memory;
  std::free(memory);
  return nullptr;
}

}  // namespace

void FreeResult::operator()(std::byte* memory) const {
  const size_t size = malloc_usable_size(memory);
  if (size >= kLarge && size <= kLargestSpare &&
      reinterpret_cast<uintptr_t>(memory) % kHugePage == 0) {
    madvise(memory, size - (size % kHugePage), MADV_FREE);
    memory = spare.exchange(memory);
    // Looked at afterwards, since the last user may be leaving on another thread.
    if (spare_users.load() == 0) std::free(spare.exchange(nullptr));
  }
  std::free(memory);
}

SpareResultUser::SpareResultUser() { spare_users.fetch_add(1); }

SpareResultUser::~SpareResultUser() {
  if (spare_users.fetch_sub(1) == 1) std::free(spare.exchange(nullptr));
}

ResultMemory allocate_result(size_t bytes) {
  const bool is_large = bytes >= kLarge;
  void* memory = is_large ? take_spare(bytes) : nullptr;
  if (memory == nullptr) {
    if (posix_memalign(&memory, is_large ? kHugePage : 64, std::max(bytes, size_t{1})) != 0) {
      throw std::runtime_error("no memory for a result of " + std::to_string(bytes) + " bytes");
    }
    if (is_large) madvise(memory, bytes, MADV_HUGEPAGE);
  }
  return ResultMemory(static_cast<std::byte*>(memory));
}

}  // namespace hvd
