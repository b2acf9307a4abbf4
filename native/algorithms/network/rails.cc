// Collectives between the owners of a rail, for H hosts and S bytes. A member that owns several
// rails takes each step on all of them at once.
//
// The ring sends 2S(H-1)/H bytes from each host, the least possible, in 2(H-1) steps. Recursive
// doubling sends S log H bytes in log H steps, and two more if H is no power of two.

#include "algorithms/network/rails.h"

#include <array>
#include <bit>

#include "algorithms/host/staged.h"

namespace hvd {
namespace {

// Up to here a step costs more than its bytes.
constexpr size_t kSmallBytes = size_t{32} << 10;

void combine(const Kernels& kernels, const Reduction& reduction, const std::byte* first,
             const std::byte* second, std::byte* out, size_t bytes) {
  const std::array sources{first, second};
  kernels.reduce(reduction, sources, out, nullptr, bytes / size_of(reduction.dtype));
}

}  // namespace

Rails::Rails(const Topology& topology, size_t bytes)
    : topology_(topology),
      is_small_(bytes <= kSmallBytes),
      count_(is_small_ ? 1 : topology.largest_host) {
  const std::vector<Range> rails = even_shares({.begin = 0, .end = bytes}, count_);
  size_t rail = 0;
  for (const size_t member : topology.local()) {
    size_t owned = 0;
    for (; rail < count_ && position_on(topology.own_host(), rail) == shares_.size(); ++rail) {
      const Range range{.begin = owned, .end = owned + rails[rail].size()};
      if (member == topology.self) own_.push_back({.index = rail, .range = range});
      owned = range.end;
    }
    append_range(shares_, owned);
  }
}

size_t Rails::position_on(size_t host, size_t rail) const {
  return rail * topology_.hosts[host].size() / count_;
}

size_t Rails::owner(size_t host, const Rail& rail) const {
  return topology_.hosts[host][position_on(host, rail.index)];
}

Task Rails::allreduce(DataTransport& transport, const Kernels& kernels, Reduction reduction,
                      std::byte* data, std::byte* scratch) const {
  return is_small_ ? recursive_doubling(transport, kernels, reduction, data, scratch)
                   : ring(transport, kernels, reduction, data, scratch);
}

// A rail has a *part* for each host. In step t a host passes on part (host - t), and gets part
// (host - t - 1): to add to its own in the first H-1 steps, and to keep in the rest.
Task Rails::ring(DataTransport& transport, const Kernels& kernels, Reduction reduction,
                 std::byte* data, std::byte* scratch) const {
  const size_t hosts = topology_.hosts.size();
  const size_t host = topology_.own_host();
  const auto part = [&](const Rail& rail, size_t step) {
    const size_t bytes = round_up(pieces_in(rail.range.size(), hosts), 64);
    return rail.range.piece((host + (2 * hosts) - step) % hosts, bytes);
  };
  for (size_t step = 0; step < 2 * (hosts - 1); ++step) {
    const bool adds = step < hosts - 1;
    for (const Rail& rail : own_) {
      const Range sent = part(rail, step);
      const Range received = part(rail, step + 1);
      transport.receive(owner((host + hosts - 1) % hosts, rail),
                        {(adds ? scratch : data) + received.begin, received.size()});
      transport.send(owner((host + 1) % hosts, rail), {data + sent.begin, sent.size()});
    }
    co_await transport;
    if (!adds) continue;
    for (const Rail& rail : own_) {
      const auto [begin, end] = part(rail, step + 1);
      combine(kernels, reduction, scratch + begin, data + begin, data + begin, end - begin);
    }
  }
}

// The hosts beyond a power of two hand their data to another, and get the result back.
Task Rails::recursive_doubling(DataTransport& transport, const Kernels& kernels,
                               Reduction reduction, std::byte* data, std::byte* scratch) const {
  if (own_.empty()) co_return;
  const Rail& rail = own_.front();
  const size_t bytes = rail.range.size();
  const size_t host = topology_.own_host();
  const size_t core = std::bit_floor(topology_.hosts.size());
  if (host >= core) {
    transport.send(owner(host - core, rail), {data, bytes});
    co_await transport;
    transport.receive(owner(host - core, rail), {data, bytes});
    co_await transport;
    co_return;
  }
  const bool has_extra = host + core < topology_.hosts.size();
  if (has_extra) {
    transport.receive(owner(host + core, rail), {scratch, bytes});
    co_await transport;
    combine(kernels, reduction, data, scratch, data, bytes);
  }
  for (size_t bit = 1; bit < core; bit *= 2) {
    transport.receive(owner(host ^ bit, rail), {scratch, bytes});
    transport.send(owner(host ^ bit, rail), {data, bytes});
    co_await transport;
    // The lower host's first on both sides: the order decides between NaNs, and between zeros.
    const bool is_lower = (host & bit) == 0;
    combine(kernels, reduction, is_lower ? data : scratch, is_lower ? scratch : data, data, bytes);
  }
  if (!has_extra) co_return;
  transport.send(owner(host + core, rail), {data, bytes});
  co_await transport;
}

// A binary tree, so that a host sends each chunk at most twice however many hosts there are.
Task Rails::broadcast(DataTransport& transport, size_t root_host, std::byte* data) const {
  const size_t hosts = topology_.hosts.size();
  const size_t node = (topology_.own_host() + hosts - root_host) % hosts;
  if (node != 0) {
    for (const Rail& rail : own_) {
      transport.receive(owner((((node - 1) / 2) + root_host) % hosts, rail),
                        {data + rail.range.begin, rail.range.size()});
    }
    co_await transport;
  }
  for (size_t child = (2 * node) + 1; child < std::min(hosts, (2 * node) + 3); ++child) {
    for (const Rail& rail : own_) {
      transport.send(owner((child + root_host) % hosts, rail),
                     {data + rail.range.begin, rail.range.size()});
    }
  }
  co_await transport;
}

}  // namespace hvd
