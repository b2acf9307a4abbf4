// Every reason to wake a sleeping thread. LongSleeps fails a test in which one is missed.

#include "tests/cluster.h"

namespace hvd::test {
namespace {

constexpr ClusterOptions kByHand{.background_thread = false};

bool asleep(int threads) {
  return eventually([threads] { return LongSleeps::sleepers() == threads; });
}

// Waits for the call on a thread of its own.
std::jthread expect(Cluster& cluster, int rank, const CallSpec& spec, const std::string& outcome) {
  return std::jthread([=, &cluster] { CHECK_EQ(cluster.run(rank, spec), outcome); });
}

TEST(wakeup_is_not_lost_between_the_last_look_and_the_sleep) {
  const LongSleeps long_sleeps;
  Doorbell doorbell;
  const auto rung_after_looking = [&] {
    doorbell.ring();
    return true;
  };
  CHECK(doorbell.sleep_if(rung_after_looking, std::chrono::milliseconds(1)));
}

TEST(wakeup_by_one_ring_for_a_burst_comes_for_each_sleep) {
  const LongSleeps long_sleeps;
  Doorbell doorbell;
  const auto rung_after_looking = [&] {
    doorbell.ring_once();
    doorbell.ring_once();
    return true;
  };
  for (int sleeps = 0; sleeps < 3; ++sleeps) {
    CHECK(doorbell.sleep_if(rung_after_looking, std::chrono::milliseconds(1)));
  }
}

TEST(wakeup_comes_from_a_peer_through_another_mapping) {
  Cluster cluster({.memory = Memory::kMemfd, .background_thread = false});
  const std::jthread waiter = expect(cluster, 0, {.length = 3000}, "right");
  CHECK(asleep(1));
  CHECK_EQ(cluster.run(1, {.length = 3000}), "right");
}

TEST(wakeup_comes_from_a_submission_on_another_thread) {
  Cluster cluster(kByHand);
  const std::jthread waiter = expect(cluster, 0, {.name = "late"}, "right");
  // The first round ends without a match, so that rank 0 can take in new work.
  Call& early = cluster.start(1, {.name = "early"});
  CHECK(asleep(1));
  CHECK(!cluster.poll(1, early));
  const std::jthread peer([&] {
    CHECK_EQ(cluster.wait(1, early), "right");
    CHECK_EQ(cluster.run(1, {.name = "late"}), "right");
  });
  CHECK(asleep(2));
  cluster.start(0, {.name = "early"});
}

TEST(wakeup_comes_from_an_abort_here_or_there_and_from_a_death) {
  for (const int leaver : {0, 1}) {
    Cluster cluster(kByHand);
    const std::jthread waiter = expect(cluster, 0, {}, leaver == 0 ? "aborted [0]" : "lost [1]");
    CHECK(asleep(1));
    cluster[leaver].abort("gave up");
  }
  Cluster cluster(kByHand);
  const std::jthread waiter = expect(cluster, 0, {}, "lost [1]");
  CHECK(asleep(1));
  cluster.kill(1);
}

TEST(wakeup_comes_from_the_removal_of_the_set) {
  Cluster cluster(kByHand);
  const SetKey set = cluster.add_set({0, 1});
  const std::jthread waiter = expect(cluster, 0, {.set = set}, "aborted []");
  CHECK(asleep(1));
  cluster[0].remove_set(set);
}

TEST(wakeup_hands_work_to_the_background_thread_when_the_last_waiter_leaves) {
  Cluster cluster({});
  for (size_t step = 0; step < 50; ++step) {
    const CallSpec left_behind{.length = 1500, .name = "left behind", .salt = step};
    Call* call = nullptr;
    in_parallel(2, [&](int rank) {
      if (rank == 0) call = &cluster.start(0, left_behind);
      CHECK_EQ(cluster.run(rank, {.salt = step}), "right");
      if (rank == 1) CHECK_EQ(cluster.run(1, left_behind), "right");
    });
    CHECK_EQ(cluster.wait(0, *call), "right");
  }
}

TEST(wakeup_by_the_clock_lets_a_wait_be_interrupted_and_resumed) {
  Cluster cluster({.long_sleeps = false});
  Call& call = cluster.start(0, {});
  CHECK(!cluster[0].wait(*call.operation(), [] { return true; }));
  CHECK_EQ(cluster.run(1, {}), "right");
  CHECK_EQ(cluster.wait(0, call), "right");
}

TEST(wakeup_comes_from_the_watchdog_in_a_deadlock) {
  Cluster cluster({.stall = {.warning = 0, .deadlock = 0.2, .any_wait = 0}});
  in_parallel(
      2, [&](int rank) { CHECK(cluster.run(rank, {.name = show(rank)}).starts_with("stall")); });
}

}  // namespace
}  // namespace hvd::test
