// The least that an in-place allreduce in shared memory must do, with no matching and no checks.
// Compiled at run time with ELEMENT (the type), RANKS and CROWDED (1 if ranks outnumber CPUs).
// A wait has no limit of its own: hvdbench ends a job that makes no progress.

#include <sched.h>
#include <stdatomic.h>
#include <stddef.h>

#if defined(__AVX512F__)
#define VECTOR_BYTES 64
#elif defined(__AVX2__)
#define VECTOR_BYTES 32
#else
#define VECTOR_BYTES 16
#endif

enum { kLine = 64, kSpins = CROWDED ? 0 : 1 << 16 };

typedef ELEMENT Vector
    __attribute__((vector_size(VECTOR_BYTES), aligned(sizeof(ELEMENT)), may_alias));

// Two lines each, as processors fetch lines in pairs.
typedef struct {
  _Alignas(2 * kLine) atomic_size_t count;
} Arrivals;

// A rank's own copy. Its share is the bytes from `begin` to `end` of every buffer.
typedef struct {
  Arrivals *arrivals;
  char *first_buffer;
  size_t stride, begin, end, rank, barriers;
} Plan;

static void barrier(Plan *plan) {
  const size_t count = ++plan->barriers;
  atomic_store_explicit(&plan->arrivals[plan->rank].count, count, memory_order_release);
  for (size_t rank = 0; rank < RANKS; ++rank) {
    if (rank == plan->rank) continue;
    atomic_size_t *theirs = &plan->arrivals[rank].count;
    for (size_t spins = 0; atomic_load_explicit(theirs, memory_order_acquire) < count; ++spins) {
      if (spins >= kSpins) sched_yield();
    }
  }
}

static inline void sum_line(char *at, size_t stride) {
  enum { kVectors = kLine / VECTOR_BYTES };
  Vector sums[kVectors];
  for (int i = 0; i < kVectors; ++i) sums[i] = ((Vector *)at)[i];
  for (size_t rank = 1; rank < RANKS; ++rank) {
    for (int i = 0; i < kVectors; ++i) sums[i] += ((Vector *)(at + rank * stride))[i];
  }
  for (size_t rank = 0; rank < RANKS; ++rank) {
    for (int i = 0; i < kVectors; ++i) ((Vector *)(at + rank * stride))[i] = sums[i];
  }
}

static inline void sum_element(char *at, size_t stride) {
  ELEMENT sum = *(ELEMENT *)at;
  for (size_t rank = 1; rank < RANKS; ++rank) sum += *(ELEMENT *)(at + rank * stride);
  for (size_t rank = 0; rank < RANKS; ++rank) *(ELEMENT *)(at + rank * stride) = sum;
}

void allreduce(Plan *plan) {
  const size_t stride = plan->stride;
  char *at = plan->first_buffer + plan->begin, *const end = plan->first_buffer + plan->end;
  barrier(plan);
  for (; at < end && (size_t)at % kLine; at += sizeof(ELEMENT)) sum_element(at, stride);
  for (; end - at >= kLine; at += kLine) sum_line(at, stride);
  for (; at < end; at += sizeof(ELEMENT)) sum_element(at, stride);
  barrier(plan);
}
