#include "engine/negotiation/cache_bits.h"

#include "tests/check.h"
#include "tests/random.h"
#include "transport/channel.h"

namespace hvd::test {
namespace {

// Few distinct slots, so that windows often share a prefix.
CacheBits random_cache_bits(Random& random) {
  CacheBits cache_bits;
  cache_bits.carries_payload = !random.one_in(3);
  cache_bits.needs_staging = random.one_in(4);
  cache_bits.requests_sync = random.one_in(4);
  cache_bits.orders_launches = random.one_in(4);
  cache_bits.is_gpu_busy = random.one_in(4);
  cache_bits.joined = random.one_in(6);
  if (cache_bits.joined) return cache_bits;
  cache_bits.diverged = random.one_in(4);
  cache_bits.named.resize(random.below(4));
  for (uint64_t& word : cache_bits.named)
    word = uint64_t{random.below(256)} << (8 * random.below(8));
  cache_bits.unnamed.resize(random.below(4));
  for (CacheBits::Slot& slot : cache_bits.unnamed) slot = random.one_in(4) ? 300 : 1;
  return cache_bits;
}

CacheBits merged(CacheBits a, const CacheBits& b) {
  a.merge(b);
  return a;
}

CacheBits window(std::vector<CacheBits::Slot> slots) {
  CacheBits cache_bits;
  cache_bits.unnamed = std::move(slots);
  return cache_bits;
}

Bytes encoded(const CacheBits& cache_bits) {
  Bytes bytes;
  cache_bits.write_over(bytes);
  return bytes;
}

TEST(cache_bits_merge_is_associative_commutative_and_idempotent) {
  Random random(1);
  for (int trial = 0; trial < 5000; ++trial) {
    const CacheBits a = random_cache_bits(random);
    const CacheBits b = random_cache_bits(random);
    const CacheBits c = random_cache_bits(random);
    CHECK(merged(merged(a, b), c) == merged(a, merged(b, c)));
    CHECK(merged(a, b) == merged(b, a));
    CHECK(merged(a, a) == a);
  }
}

TEST(cache_bits_of_a_joined_member_are_the_identity_but_for_the_payload) {
  Random random(2);
  CacheBits joined;
  joined.joined = true;
  for (int trial = 0; trial < 200; ++trial) {
    const CacheBits a = random_cache_bits(random);
    CacheBits expected = a;
    expected.carries_payload = false;
    CHECK(merged(a, joined) == expected);
    CHECK(merged(joined, a) == expected);
  }
}

TEST(cache_bits_merge_keeps_the_named_slots_that_both_have) {
  CacheBits a;
  CacheBits b;
  a.named = {0b0110, 0b1, 0b1};
  b.named = {0b1100, 0b1};
  CHECK_EQ(merged(a, b).named, (std::vector<uint64_t>{0b0100, 0b1}));
}

TEST(cache_bits_need_staging_if_any_member_does) {
  CacheBits staged;
  staged.needs_staging = true;
  CHECK(merged(CacheBits(), staged).needs_staging);
}

TEST(cache_bits_diverge_only_where_every_member_has_an_operation) {
  const CacheBits differing = merged(window({4, 5, 6}), window({4, 7, 6}));
  CHECK_EQ(differing.unnamed, std::vector<CacheBits::Slot>{4});
  CHECK(differing.diverged);
  CHECK(merged(differing, window({4, 5})).diverged);
  CHECK(merged(differing, window({4})) == window({4}));
  CHECK(merged(window({4, 5}), window({4})) == window({4}));
}

TEST(cache_bits_survive_a_round_trip_into_a_used_object) {
  Random random(3);
  CacheBits copy;
  for (int trial = 0; trial < 500; ++trial) {
    const CacheBits cache_bits = random_cache_bits(random);
    const Bytes bytes = encoded(cache_bits);
    Reader reader(bytes);
    copy.read(reader);
    CHECK(copy == cache_bits);
    CHECK(reader.rest().empty());
  }
}

TEST(cache_bits_at_their_largest_leave_half_the_head_for_uncached_requests) {
  CacheBits largest;
  largest.named.assign(CacheBits::kMaxSlots / 64, ~uint64_t{0});
  largest.unnamed.assign(CacheBits::kWindow, CacheBits::kMaxSlots - 1);
  const Bytes bytes = encoded(largest);
  CHECK(bytes.size() <= ControlChannel::kHeadBytes / 2);
  CacheBits copy;
  Reader reader(bytes);
  copy.read(reader);
  CHECK(copy == largest);
}

}  // namespace
}  // namespace hvd::test
