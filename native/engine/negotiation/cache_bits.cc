#include "engine/negotiation/cache_bits.h"

#include <algorithm>

namespace hvd {
namespace {

// Small, so that a short allreduce and its cache bits fit in one cache line.
struct Header {
  uint16_t named;
  uint16_t unnamed;
  uint16_t flags;
};

constexpr unsigned kDiverged = 1;
constexpr unsigned kJoined = 2;
constexpr unsigned kCarriesPayload = 4;
constexpr unsigned kNeedsStaging = 8;
constexpr unsigned kRequestsSync = 16;
constexpr unsigned kOrdersLaunches = 32;
constexpr unsigned kIsGpuBusy = 64;

template <typename T>
void read_array(Reader& reader, size_t count, std::vector<T>& items) {
  const ByteView bytes = reader.take(count * sizeof(T));
  items.resize(count);
  copy_bytes(items.data(), bytes.data(), bytes.size());
}

}  // namespace

void CacheBits::merge(const CacheBits& other) {
  const bool both_carry = carries_payload && other.carries_payload;
  const bool either_stages = needs_staging || other.needs_staging;
  const bool either_requests_sync = requests_sync || other.requests_sync;
  const bool either_orders = orders_launches || other.orders_launches;
  const bool either_is_busy = is_gpu_busy || other.is_gpu_busy;
  if (joined) {
    *this = other;
  } else if (!other.joined) {
    named.resize(std::min(named.size(), other.named.size()));
    for (size_t word = 0; word < named.size(); ++word) named[word] &= other.named[word];

    const auto [mine, theirs] = std::ranges::mismatch(unnamed, other.unnamed);
    diverged =
        (mine != unnamed.end() || diverged) && (theirs != other.unnamed.end() || other.diverged);
    unnamed.erase(mine, unnamed.end());
  }
  carries_payload = both_carry;
  needs_staging = either_stages;
  requests_sync = either_requests_sync;
  orders_launches = either_orders;
  is_gpu_busy = either_is_busy;
}

void CacheBits::write_over(Bytes& out) const {
  const Header header{
      .named = static_cast<uint16_t>(named.size()),
      .unnamed = static_cast<uint16_t>(unnamed.size()),
      .flags = static_cast<uint16_t>(
          (diverged ? kDiverged : 0U) | (joined ? kJoined : 0U) |
          (carries_payload ? kCarriesPayload : 0U) | (needs_staging ? kNeedsStaging : 0U) |
          (requests_sync ? kRequestsSync : 0U) | (orders_launches ? kOrdersLaunches : 0U) |
          (is_gpu_busy ? kIsGpuBusy : 0U))};
  const size_t named_bytes = named.size() * sizeof(uint64_t);
  const size_t unnamed_bytes = unnamed.size() * sizeof(Slot);
  out.resize(sizeof header + named_bytes + unnamed_bytes);
  copy_bytes(out.data(), &header, sizeof header);
  copy_bytes(out.data() + sizeof header, named.data(), named_bytes);
  copy_bytes(out.data() + sizeof header + named_bytes, unnamed.data(), unnamed_bytes);
}

void CacheBits::read(Reader& reader) {
  const auto header = reader.get<Header>();
  diverged = (header.flags & kDiverged) != 0;
  joined = (header.flags & kJoined) != 0;
  carries_payload = (header.flags & kCarriesPayload) != 0;
  needs_staging = (header.flags & kNeedsStaging) != 0;
  requests_sync = (header.flags & kRequestsSync) != 0;
  orders_launches = (header.flags & kOrdersLaunches) != 0;
  is_gpu_busy = (header.flags & kIsGpuBusy) != 0;
  read_array(reader, header.named, named);
  read_array(reader, header.unnamed, unnamed);
}

void write_merged(const CacheBits& cache_bits, size_t member, ByteView uncached, Bytes& out) {
  cache_bits.write_over(out);
  if (uncached.empty()) return;
  Writer writer(out);
  writer.put(static_cast<uint32_t>(member));
  writer.put(static_cast<uint16_t>(uncached.size()));
  writer.append(uncached.data(), uncached.size());
}

void merge_messages(Bytes& into, ByteView other) {
  Reader first(into);
  Reader second(other);
  CacheBits merged;
  CacheBits cache_bits;
  merged.read(first);
  cache_bits.read(second);
  merged.merge(cache_bits);
  Bytes both;
  merged.write_over(both);
  Writer writer(both);
  for (const ByteView rest : {first.rest(), second.rest()}) writer.append(rest.data(), rest.size());
  into = std::move(both);
}

void read_merged(ByteView message, CacheBits& cache_bits, std::span<ByteView> uncached) {
  Reader reader(message);
  cache_bits.read(reader);
  std::ranges::fill(uncached, ByteView());
  while (!reader.rest().empty()) {
    const size_t member = reader.get<uint32_t>();
    require_valid(member < uncached.size());
    uncached[member] = reader.take(reader.get<uint16_t>());
  }
}

}  // namespace hvd
