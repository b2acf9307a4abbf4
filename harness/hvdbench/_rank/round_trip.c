// Two ranks hand one cache line back and forth. Rank 0 makes the count odd, and rank 1 even.
// A wait has no limit of its own: hvdbench ends a job that makes no progress.

#include <sched.h>
#include <stdatomic.h>

enum { kSpins = 1 << 16 };

void round_trips(atomic_uint *count, unsigned rank, unsigned trips) {
  for (unsigned trip = 0; trip < trips; ++trip) {
    unsigned seen, spins = 0;
    while ((seen = atomic_load_explicit(count, memory_order_acquire)) % 2 != rank) {
      if (++spins > kSpins) sched_yield();
    }
    atomic_store_explicit(count, seen + 1, memory_order_release);
  }
}
