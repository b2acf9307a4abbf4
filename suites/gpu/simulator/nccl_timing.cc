// In the timed mode, a kernel moves no data. Its transfer begins when its peers' kernels have
// started, and takes the link's latency, and its bytes at the link's bus bandwidth.

#include <fcntl.h>
#include <linux/futex.h>
#include <sys/mman.h>
#include <sys/syscall.h>

#include <algorithm>
#include <optional>

#include "nccl_kernels.h"

namespace sim {
namespace {

constexpr Nanoseconds kTimeForEachFurtherCall = 1000;

// The kernels that one member has started with another. It is never more than one ahead.
struct Arrivals {
  std::atomic<uint32_t> count;
  Nanoseconds starts[2];
};

Arrivals& arrivals(Link& link, int from, int to) {
  if (!link.arrivals) {
    const size_t bytes = sizeof(Arrivals) * link.size * link.size;
    const int file = open((link.prefix + ".arrivals").c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    if (ftruncate(file, static_cast<off_t>(bytes)) != 0) violation("no SIMULATED_NCCL_FOLDER");
    link.arrivals.reset(mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0),
                        [bytes](void* memory) { munmap(memory, bytes); });
    close(file);
  }
  return static_cast<Arrivals*>(link.arrivals.get())[from * link.size + to];
}

// Nothing if the communicator has been aborted.
std::optional<Nanoseconds> latest_start(Link& link, const std::set<int>& peers, Nanoseconds start) {
  for (const int peer : peers) {
    Arrivals& own = arrivals(link, link.rank, peer);
    own.starts[own.count % 2] = start;
    ++own.count;
    syscall(SYS_futex, &own.count, FUTEX_WAKE, 1);
  }
  for (const int peer : peers) {
    const uint32_t number = arrivals(link, link.rank, peer).count - 1;
    Arrivals& other = arrivals(link, peer, link.rank);
    while (other.count == number) {
      if (link.aborted) return std::nullopt;
      const timespec patience{.tv_sec = 0, .tv_nsec = 10'000'000};
      syscall(SYS_futex, &other.count, FUTEX_WAIT, number, &patience);
    }
    start = std::max(start, other.starts[number % 2]);
  }
  return start;
}

// What passes through one member's link in the busier direction, as nccl-tests reckons it.
double bus_bytes(const std::vector<Call>& calls, int size) {
  std::map<Kind, double> bytes;
  for (const Call& call : calls) bytes[call.kind] += static_cast<double>(call.bytes());
  return bytes[Kind::kAllReduce] * 2 * (size - 1) / size +
         (bytes[Kind::kAllGather] + bytes[Kind::kReduceScatter]) * (size - 1) +
         bytes[Kind::kBroadcast] + bytes[Kind::kReduce] +
         std::max(bytes[Kind::kSend], bytes[Kind::kRecv]);
}

double setting(const char* name, double usual) {
  const std::string given = variable(name);
  return given.empty() ? usual : std::stod(given);
}

}  // namespace

Nanoseconds time_kernel(Link& link, const std::vector<Call>& calls, Nanoseconds start) {
  static const double latency = 1000 * setting("SIMULATED_NCCL_MICROSECONDS", 10);
  static const double bandwidth = setting("SIMULATED_NCCL_GB_PER_SECOND", 350);
  count("kernels started");
  const bool runs = await(link, [&] {
    const bool waits = kernels_held || injected_error != 0;
    if (waits) start = std::max(start, now());
    return !waits;
  });
  const auto all_started = latest_start(link, peers_of(link, calls), start);
  if (!runs || !all_started) {
    count("kernels aborted");
    return std::max(start, now());
  }
  return *all_started + kTimeForEachFurtherCall * (std::ssize(calls) - 1) +
         std::lround(latency + bus_bytes(calls, link.size) / bandwidth);
}

}  // namespace sim
