// When a wait in the program's collective ends for an adapter's sync request, and when it must not.

#include "tests/cluster.h"

namespace hvd::test {
namespace {

constexpr ClusterOptions kThreeByHand{.size = 3, .background_thread = false};

Call& start_as(Role role, Cluster& cluster, int rank, const CallSpec& spec) {
  Call& call = cluster.prepare(rank, spec);
  call.operation()->role = role;
  cluster[rank].submit(call.operation(), false);
  return call;
}

// Enough steps for every round that anything gives rise to.
void poll_all(Cluster& cluster, const std::vector<Call*>& by_rank) {
  for (int step = 0; step < 20; ++step) {
    for (int rank = 0; Call* const call : by_rank) cluster.poll(rank++, *call);
  }
}

bool held_up(Cluster& cluster, int rank, const Call& call) {
  return cluster[rank].registry().is_held_up(*call.operation());
}

TEST(sync_request_wakes_a_sleeping_waiter_which_answers_and_then_goes_on) {
  Cluster cluster({.background_thread = false});
  const std::jthread waiter([&] {
    Call& logged = cluster.start(0, {});
    CHECK(!cluster[0].wait(*logged.operation(), nullptr, {.answers_sync = true}));
    CHECK_EQ(cluster.wait(0, start_as(Role::kSyncRequest, cluster, 0, {.name = "sync"})), "right");
    CHECK(cluster[0].wait(*logged.operation(), nullptr, {.answers_sync = true}));
    CHECK_EQ(logged.outcome(), "right");
  });
  CHECK(eventually([] { return LongSleeps::sleepers() == 1; }));
  start_as(Role::kAdapter, cluster, 1, {.name = "bucket"});
  CHECK_EQ(cluster.wait(1, start_as(Role::kSyncRequest, cluster, 1, {.name = "sync"})), "right");
  CHECK_EQ(cluster.run(1, {}), "right");
}

TEST(sync_request_waits_until_the_requester_has_none_of_the_programs_calls_pending) {
  Cluster cluster(kThreeByHand);
  cluster.start(0, {.name = "early"});
  Call& sync = start_as(Role::kSyncRequest, cluster, 0, {.name = "sync"});
  Call& early = cluster.start(1, {.name = "early"});
  Call& late = cluster.start(1, {.name = "late"});
  Call& slow = cluster.start(2, {.name = "late"});
  poll_all(cluster, {&sync, &late, &slow});
  CHECK(!held_up(cluster, 1, early));

  cluster.start(2, {.name = "early"});
  poll_all(cluster, {&sync, &late, &slow});
  CHECK_EQ(early.outcome(), "right");
  CHECK(held_up(cluster, 1, late) && held_up(cluster, 2, slow));
}

TEST(sync_request_spares_a_rank_whose_adapter_is_at_work_and_one_that_has_joined) {
  Cluster cluster(kThreeByHand);
  Call& sync = start_as(Role::kSyncRequest, cluster, 0, {.name = "sync"});
  start_as(Role::kAdapter, cluster, 1, {.name = "bucket"});
  Call& logged = cluster.start(1, {});
  Call& join = cluster.start(2, {.kind = Kind::kJoin, .tensors = 0});
  poll_all(cluster, {&sync, &logged, &join});
  CHECK(!held_up(cluster, 1, logged) && !held_up(cluster, 2, join));
}

}  // namespace
}  // namespace hvd::test
