#include "engine/negotiation/cache_bits.h"

#include "tests/check.h"
#include "tests/random.h"
#include "transport/channel.h"

namespace hvd::test {
namespace {

// Few distinct slots, so that windows often share a prefix.
Summary random_summary(Dice& dice) {
  Summary summary;
  summary.carries_payload = !dice.one_in(3);
  summary.needs_staging = dice.one_in(4);
  summary.summons = dice.one_in(4);
  summary.joined = dice.one_in(6);
  if (summary.joined) return summary;
  summary.diverged = dice.one_in(4);
  summary.named.resize(dice.below(4));
  for (uint64_t& word : summary.named) word = uint64_t{dice.below(256)} << (8 * dice.below(8));
  summary.unnamed.resize(dice.below(4));
  for (Summary::Slot& slot : summary.unnamed) slot = dice.one_in(4) ? 300 : 1;
  return summary;
}

Summary merged(Summary a, const Summary& b) {
  a.merge(b);
  return a;
}

Summary window(std::vector<Summary::Slot> slots) {
  Summary summary;
  summary.unnamed = std::move(slots);
  return summary;
}

Bytes encoded(const Summary& summary) {
  Bytes bytes;
  Writer writer(bytes);
  summary.write(writer);
  return bytes;
}

TEST(summary_merge_is_associative_commutative_and_idempotent) {
  Dice dice(1);
  for (int trial = 0; trial < 5000; ++trial) {
    const Summary a = random_summary(dice);
    const Summary b = random_summary(dice);
    const Summary c = random_summary(dice);
    CHECK(merged(merged(a, b), c) == merged(a, merged(b, c)));
    CHECK(merged(a, b) == merged(b, a));
    CHECK(merged(a, a) == a);
  }
}

TEST(summary_of_a_joined_member_is_the_identity_but_for_the_payload) {
  Dice dice(2);
  Summary joined;
  joined.joined = true;
  for (int trial = 0; trial < 200; ++trial) {
    const Summary a = random_summary(dice);
    Summary expected = a;
    expected.carries_payload = false;
    CHECK(merged(a, joined) == expected);
    CHECK(merged(joined, a) == expected);
  }
}

TEST(summary_merge_keeps_the_named_slots_that_both_have) {
  Summary a;
  Summary b;
  a.named = {0b0110, 0b1, 0b1};
  b.named = {0b1100, 0b1};
  CHECK_EQ(merged(a, b).named, (std::vector<uint64_t>{0b0100, 0b1}));
}

TEST(summary_needs_staging_if_any_member_does) {
  Summary staged;
  staged.needs_staging = true;
  CHECK(merged(Summary(), staged).needs_staging);
}

TEST(summary_diverges_only_where_every_member_has_an_operation) {
  const Summary differing = merged(window({4, 5, 6}), window({4, 7, 6}));
  CHECK_EQ(differing.unnamed, std::vector<Summary::Slot>{4});
  CHECK(differing.diverged);
  CHECK(merged(differing, window({4, 5})).diverged);
  CHECK(merged(differing, window({4})) == window({4}));
  CHECK(merged(window({4, 5}), window({4})) == window({4}));
}

TEST(summary_survives_a_round_trip_into_a_used_summary) {
  Dice dice(3);
  Summary copy;
  for (int trial = 0; trial < 500; ++trial) {
    const Summary summary = random_summary(dice);
    const Bytes bytes = encoded(summary);
    Reader reader(bytes);
    copy.read(reader);
    CHECK(copy == summary);
    CHECK(reader.rest().empty());
  }
}

TEST(summary_at_its_largest_leaves_half_the_head_for_announcements) {
  Summary largest;
  largest.named.assign(Summary::kMaxSlots / 64, ~uint64_t{0});
  largest.unnamed.assign(Summary::kWindow, Summary::kMaxSlots - 1);
  const Bytes bytes = encoded(largest);
  CHECK(bytes.size() <= Mailbox::kHeadBytes / 2);
  Summary copy;
  Reader reader(bytes);
  copy.read(reader);
  CHECK(copy == largest);
}

}  // namespace
}  // namespace hvd::test
