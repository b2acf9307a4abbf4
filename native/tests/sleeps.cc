#include "tests/sleeps.h"

#include <dlfcn.h>
#include <linux/futex.h>
#include <sys/syscall.h>

#include <atomic>
#include <cerrno>
#include <ctime>

namespace hvd::test {
namespace {

// Relaxed, so that they order nothing and hide no race from ThreadSanitizer.
std::atomic<bool> stretching{false};
std::atomic<int> sleeping{0};

}  // namespace

LongSleeps::LongSleeps() { stretching.store(true, std::memory_order_relaxed); }
LongSleeps::~LongSleeps() { stretching.store(false, std::memory_order_relaxed); }
int LongSleeps::sleepers() { return sleeping.load(std::memory_order_relaxed); }

// Takes the place of syscall(2) in this program. Linux passes variadic integers like fixed ones.
long watched_syscall(long number, void* a, long b, long c, const timespec* limit, long e,
                     long f) __asm__("syscall");

long watched_syscall(long number, void* a, long b, long c, const timespec* limit, long e, long f) {
  static const auto real = reinterpret_cast<long (*)(long, ...)>(dlsym(RTLD_NEXT, "syscall"));
  const bool stretched = stretching.load(std::memory_order_relaxed) && number == SYS_futex &&
                         static_cast<int>(b) == FUTEX_WAIT && limit != nullptr &&
                         limit->tv_sec < kTimeout.count();
  if (!stretched) return real(number, a, b, c, limit, e, f);

  const timespec timeout{.tv_sec = kTimeout.count(), .tv_nsec = 0};
  sleeping.fetch_add(1, std::memory_order_relaxed);
  const long result = real(number, a, b, c, &timeout, e, f);
  const bool was_woken = result == 0 || errno != ETIMEDOUT;
  sleeping.fetch_sub(1, std::memory_order_relaxed);
  CHECK(was_woken);
  return result;
}

}  // namespace hvd::test
