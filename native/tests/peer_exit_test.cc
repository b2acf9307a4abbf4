// Ranks that shut down, abort or die, at a chosen step, or left to race.

#include <array>
#include <set>

#include "tests/cluster.h"
#include "tests/random.h"
#include "tests/requests.h"

namespace hvd::test {
namespace {

enum class End : uint8_t { kAbort, kDeath };

// Rank 1 ends after the ranks have taken `steps` steps in all. Returns the survivors' outcomes.
std::set<std::string> end_after(size_t steps, End end, Memory memory, const CallSpec& spec,
                                bool& had_finished) {
  Cluster cluster({.size = 3, .memory = memory, .background_thread = false});
  const std::array<Call*, 3> calls{&cluster.start(0, spec), &cluster.start(1, spec),
                                   &cluster.start(2, spec)};
  for (size_t step = 0; step < steps; ++step) {
    cluster.poll(static_cast<int>(step % 3), *calls[step % 3]);
  }
  had_finished = calls[1]->operation()->done();
  if (end == End::kDeath) {
    cluster.kill(1);
  } else {
    cluster[1].abort("gave up");
    CHECK_EQ(calls[1]->outcome(), had_finished ? "right" : "aborted [1]");
    calls[1]->discard_tensors();
  }
  std::array<std::string, 2> outcomes;
  in_parallel(2, [&](int index) {
    const auto slot = static_cast<size_t>(index);
    outcomes.at(slot) = cluster.wait(2 * index, *calls[2 * slot]);
  });
  return {outcomes.begin(), outcomes.end()};
}

void end_at_every_step(End end, Memory memory, const CallSpec& spec) {
  const std::set<std::string> right{"right"};
  bool had_finished = false;
  for (size_t steps = 0; !had_finished && CHECK(steps < 100); ++steps) {
    std::set<std::string> outcomes = end_after(steps, end, memory, spec, had_finished);
    if (steps == 0) {
      CHECK_EQ(outcomes, std::set<std::string>{"lost [1]"});
    } else if (had_finished) {
      CHECK_EQ(outcomes, right);
    } else {
      // A survivor may finish with what rank 1 had already sent.
      outcomes.erase("lost [1]");
      if (!outcomes.empty()) CHECK_EQ(outcomes, right);
    }
  }
}

TEST(peer_exit_by_abort_at_any_step_gives_the_result_or_an_error) {
  end_at_every_step(End::kAbort, Memory::kOneMapping, {});
  end_at_every_step(End::kAbort, Memory::kOneMapping, {.length = 3000, .in_place = true});
  end_at_every_step(End::kAbort, Memory::kOneMapping, {.kind = Kind::kAlltoall, .length = 1000});
  end_at_every_step(End::kAbort, Memory::kMemfdWithCma, {.length = 6000, .in_place = true});
}

TEST(peer_exit_by_death_at_any_step_gives_the_result_or_an_error) {
  end_at_every_step(End::kDeath, Memory::kMemfd, {});
  end_at_every_step(End::kDeath, Memory::kMemfd, {.length = 3000});
}

TEST(peer_exit_by_abort_may_race_with_transfers) {
  for (size_t trial = 0; trial < 16; ++trial) {
    const Memory memory = trial % 2 == 0 ? Memory::kOneMapping : Memory::kMemfdWithCma;
    Cluster cluster({.size = 3, .memory = memory});
    in_parallel(3, [&](int rank) {
      std::vector<Call*> calls;
      for (size_t index = 0; index < 4; ++index) {
        const Kind kind = index % 2 == 0 ? Kind::kAllreduce : Kind::kAllgather;
        calls.push_back(&cluster.start(rank, {.kind = kind, .length = 2500, .salt = index}));
      }
      if (rank == 1) {
        CHECK_EQ(cluster.wait(1, *calls[trial / 2 % 3]), "right");
        cluster[1].abort("gave up");
      }
      for (Call* const call : calls) {
        const std::string outcome = rank == 1 ? call->outcome() : cluster.wait(rank, *call);
        if (outcome != "right") CHECK_EQ(outcome, rank == 1 ? "aborted [1]" : "lost [1]");
        call->discard_tensors();
      }
    });
  }
}

TEST(peer_exit_by_an_exception_fails_every_operation_and_tells_the_peers_why) {
  Cluster cluster({.failing_rank = 1});
  in_parallel(2, [&](int rank) {
    const std::array<Call*, 2> calls{&cluster.start(rank, {.name = show(rank)}),
                                     &cluster.start(rank, {.length = 3000, .tensors = 2})};
    for (Call* const call : calls) {
      if (!CHECK_EQ(cluster.wait(rank, *call), rank == 1 ? "aborted [1]" : "lost [1]")) continue;
      CHECK(mentions(call->operation()->failure->message, "the backend broke"));
    }
  });
}

TEST(peer_exit_leaves_the_sets_without_that_rank_working) {
  Cluster cluster({.size = 3});
  const SetKey others = cluster.add_set({0, 2});
  cluster.shutdown(1);
  in_parallel(2, [&](int index) {
    CHECK_EQ(cluster.run(2 * index, {}), "lost [1]");
    CHECK_EQ(cluster.run(2 * index, {.length = 3000, .set = others}), "right");
  });
}

TEST(peer_exit_is_blamed_on_the_first_rank_to_leave) {
  Cluster cluster({.size = 3});
  cluster[2].abort("gave up");
  CHECK_EQ(cluster.run(1, {}), "lost [2]");
  cluster.shutdown(1);
  CHECK_EQ(cluster.run(0, {}), "lost [2]");
}

TEST(shutdown_completes_what_every_rank_has_submitted) {
  for (uint64_t seed = 0; seed < 12; ++seed) {
    Cluster cluster({.size = 3});
    std::atomic<int> ready{0};
    in_parallel(3, [&](int rank) {
      Random random(seed);
      std::vector<Call*> calls;
      for (size_t index = 0; index < 5; ++index) {
        const auto kind = random.pick<Kind>({Kind::kAllreduce, Kind::kAllgather, Kind::kBarrier});
        calls.push_back(&cluster.start(rank, {.kind = kind, .length = random.below(2000)}));
      }
      Call& lonely = cluster.start(rank, {.name = show(rank)});
      ++ready;
      CHECK(eventually([&] { return ready.load() == 3; }));
      if (rank == 0 || seed % 2 == 0) cluster.shutdown(rank);
      for (Call* const call : calls) CHECK_EQ(cluster.wait(rank, *call), "right");
      const std::string outcome = cluster.wait(rank, lonely);
      CHECK(outcome.starts_with("lost") || outcome == "aborted [" + show(rank) + "]");
    });
  }
}

TEST(shutdown_right_after_an_operation_does_not_fail_it_on_a_slower_rank) {
  for (const CallSpec& last :
       {CallSpec{}, {.length = 3000}, {.kind = Kind::kBarrier}, {.kind = Kind::kJoin}}) {
    Cluster cluster({.background_thread = false});
    Call& slow = cluster.start(1, last);
    Call& fast = cluster.start(0, last);
    for (int step = 0; !fast.operation()->done() && CHECK(step < 100); ++step) {
      cluster.poll(1, slow);
      cluster.poll(0, fast);
    }
    cluster.shutdown(0);
    CHECK(eventually([&] { return cluster[1].broken(); }));
    CHECK_EQ(cluster.wait(1, slow), "right");
    CHECK_EQ(cluster.run(1, last), "lost [0]");
  }
}

TEST(shutdown_is_answered_by_a_peer_with_nothing_pending) {
  Cluster cluster({});
  Call& call = cluster.start(0, {});
  cluster.shutdown(0);
  CHECK_EQ(call.outcome(), "aborted [0]");
}

TEST(shutdown_is_answered_by_a_peer_that_drains_another_set) {
  Cluster cluster({.background_thread = false});
  const std::array<Call*, 2> calls{&cluster.start(0, {.set = 0}),
                                   &cluster.start(1, {.set = cluster.add_set({0, 1})})};
  in_parallel(2, [&](int rank) { cluster.shutdown(rank); });
  for (const Call* const call : calls) CHECK(call->operation()->failure != nullptr);
}

TEST(shutdown_may_race_with_threads_that_submit_and_wait) {
  for (int trial = 0; trial < 12; ++trial) {
    Cluster cluster({});
    std::atomic<int> completed{0};
    in_parallel(5, [&](int index) {
      if (index == 4) {
        CHECK(eventually([&] { return completed.load(std::memory_order_relaxed) >= trial; }));
        cluster.shutdown(0);
        return;
      }
      const int rank = index % 2;
      const CallSpec spec{.length = index < 2 ? 1U : 1500U, .name = show(index / 2)};
      std::string outcome;
      while ((outcome = cluster.run(rank, spec)) == "right") {
        completed.fetch_add(1, std::memory_order_relaxed);
      }
      CHECK_EQ(outcome, rank == 0 ? "aborted [0]" : "lost [0]");
    });
  }
}

TEST(shutdown_does_not_strand_a_callback_that_comes_after_it) {
  std::atomic<int> callbacks{0};
  Cluster cluster({});
  cluster.shutdown(0);
  Call& call = cluster.prepare(0, {});
  call.operation()->on_done = [&](Operation& /*operation*/) { ++callbacks; };
  cluster[0].submit(call.operation(), false);
  CHECK_EQ(callbacks.load(), 1);
  CHECK_EQ(call.outcome(), "aborted [0]");
}

}  // namespace
}  // namespace hvd::test
