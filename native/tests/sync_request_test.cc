// When a wait in the program's collective ends for an adapter's summons, and when it must not.

#include "tests/cluster.h"

namespace hvd::test {
namespace {

constexpr ClusterOptions kThreeByHand{.size = 3, .background_thread = false};

Call& start_as(Role role, Cluster& cluster, int rank, const Collective& collective) {
  Call& call = cluster.prepare(rank, collective);
  call.operation()->role = role;
  cluster[rank].submit(call.operation(), false);
  return call;
}

// Enough turns for every round that anything gives rise to.
void settle(Cluster& cluster, const std::vector<Call*>& by_rank) {
  for (int turn = 0; turn < 20; ++turn) {
    for (int rank = 0; Call* const call : by_rank) cluster.poll(rank++, *call);
  }
}

bool held_up(Cluster& cluster, int rank, const Call& call) {
  return cluster[rank].registry().is_held_up(*call.operation());
}

TEST(summons_wakes_a_sleeping_waiter_which_answers_and_then_goes_on) {
  Cluster cluster({.background_thread = false});
  const std::jthread waiter([&] {
    Call& logged = cluster.start(0, {});
    CHECK(!cluster[0].wait(*logged.operation(), nullptr, true));
    CHECK_EQ(cluster.wait(0, start_as(Role::kSummons, cluster, 0, {.name = "meet"})), "right");
    CHECK(cluster[0].wait(*logged.operation(), nullptr, true));
    CHECK_EQ(logged.outcome(), "right");
  });
  CHECK(eventually([] { return LongSleeps::sleepers() == 1; }));
  start_as(Role::kAdapter, cluster, 1, {.name = "bucket"});
  CHECK_EQ(cluster.wait(1, start_as(Role::kSummons, cluster, 1, {.name = "meet"})), "right");
  CHECK_EQ(cluster.run(1, {}), "right");
}

TEST(summons_waits_until_the_summoner_has_none_of_the_programs_calls_pending) {
  Cluster cluster(kThreeByHand);
  cluster.start(0, {.name = "early"});
  Call& meeting = start_as(Role::kSummons, cluster, 0, {.name = "meet"});
  Call& early = cluster.start(1, {.name = "early"});
  Call& late = cluster.start(1, {.name = "late"});
  Call& slow = cluster.start(2, {.name = "late"});
  settle(cluster, {&meeting, &late, &slow});
  CHECK(!held_up(cluster, 1, early));

  cluster.start(2, {.name = "early"});
  settle(cluster, {&meeting, &late, &slow});
  CHECK_EQ(early.outcome(), "right");
  CHECK(held_up(cluster, 1, late) && held_up(cluster, 2, slow));
}

TEST(summons_spares_a_rank_whose_adapter_is_at_work_and_one_that_has_joined) {
  Cluster cluster(kThreeByHand);
  Call& meeting = start_as(Role::kSummons, cluster, 0, {.name = "meet"});
  start_as(Role::kAdapter, cluster, 1, {.name = "bucket"});
  Call& logged = cluster.start(1, {});
  Call& join = cluster.start(2, {.kind = Kind::kJoin, .tensors = 0});
  settle(cluster, {&meeting, &logged, &join});
  CHECK(!held_up(cluster, 1, logged) && !held_up(cluster, 2, join));
}

}  // namespace
}  // namespace hvd::test
