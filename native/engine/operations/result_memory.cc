// Fresh pages cost about as much as filling them, even huge ones. So the last large result to be
// freed is kept as a *spare* for the next of about its size. The kernel may take its pages back.

#include "engine/operations/result_memory.h"

#include <malloc.h>
#include <sys/mman.h>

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

// Only a large result starts a huge page.
bool starts_huge_page(const std::byte* memory) {
  return reinterpret_cast<uintptr_t>(memory) % kHugePage == 0;
}

// Aligned by hand, with the padding's length in the byte before. posix_memalign asks for more than
// it keeps, so the block of the last result would not do for the next, which would get fresh pages.
std::byte* allocate_small(size_t bytes) {
  constexpr size_t kLine = 64;
  auto* const block = static_cast<std::byte*>(std::malloc(bytes + (2 * kLine)));
  if (block == nullptr) return nullptr;
  size_t padding = kLine - (reinterpret_cast<uintptr_t>(block) % kLine);
  if (starts_huge_page(block + padding)) padding += kLine;
  block[padding - 1] = static_cast<std::byte>(padding);
  return block + padding;
}

std::byte* allocate_large(size_t bytes) {
  if (std::byte* const kept = take_spare(bytes)) return kept;
  void* memory = nullptr;
  if (posix_memalign(&memory, kHugePage, bytes) != 0) return nullptr;
  madvise(memory, bytes, MADV_HUGEPAGE);
  return static_cast<std::byte*>(memory);
}

}  // namespace

void FreeResult::operator()(std::byte* memory) const {
  if (!starts_huge_page(memory)) return std::free(memory - static_cast<size_t>(memory[-1]));
  const size_t size = malloc_usable_size(memory);
  if (size >= kLarge && size <= kLargestSpare) {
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
  std::byte* const memory = bytes >= kLarge ? allocate_large(bytes) : allocate_small(bytes);
  if (memory == nullptr) {
    throw std::runtime_error("no memory for a result of " + std::to_string(bytes) + " bytes");
  }
  return ResultMemory(memory);
}

}  // namespace hvd
