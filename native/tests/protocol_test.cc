// Collectives between engines that run as threads, where nothing fails.

#include <array>

#include "tests/cluster.h"
#include "tests/random.h"

namespace hvd::test {
namespace {

constexpr std::array kKinds{Kind::kAllreduce, Kind::kAllgather,     Kind::kBroadcast,
                            Kind::kAlltoall,  Kind::kReducescatter, Kind::kBarrier};

CallSpec random_collective(Random& random) {
  CallSpec spec{
      .kind = random.one_in(2) ? Kind::kAllreduce : kKinds.at(random.below(kKinds.size())),
      .length = random.pick<size_t>({0, 1, 37, 2100}),
      .salt = random.below(100)};
  spec.in_place = spec.kind == Kind::kAllreduce && random.one_in(2);
  return spec;
}

// The lengths are none, less than a cache line for each member, and several steps.
std::vector<CallSpec> every_collective() {
  std::vector<CallSpec> all;
  for (const size_t length : {0U, 5U, 4501U}) {
    for (const Kind kind : kKinds) {
      all.insert(all.end(), 2, {.kind = kind, .length = length, .salt = length});  // then cached
    }
    all.push_back({.length = length, .salt = 1, .in_place = true});
    all.push_back({.length = length, .tensors = 3, .in_place = true});
    all.push_back({.length = length, .in_place = true, .adasum = true});
    all.push_back({.kind = Kind::kBroadcast, .length = length, .tensors = 2, .in_place = true});
    all.push_back({.kind = Kind::kAllgather, .length = length, .tensors = 2});
  }
  return all;
}

TEST(protocol_runs_every_collective) {
  const std::vector<CallSpec> collectives = every_collective();
  for (const ClusterOptions& options :
       {ClusterOptions{.size = 1},
        {.size = 2},
        {.size = 5},
        {.size = 2, .memory = Memory::kMemfd},
        {.size = 3, .memory = Memory::kMemfd},
        {.size = 3, .memory = Memory::kMemfdWithCma},
        {.size = 5, .memory = Memory::kNetwork, .hosts = {0, 1, 2, 3, 4}},
        {.size = 6, .memory = Memory::kNetwork, .hosts = {7, 3, 7, 5, 7, 3}}}) {
    Cluster cluster(options);
    in_parallel(options.size, [&](int rank) {
      for (size_t index = 0; index < collectives.size(); ++index) {
        const std::string label = show(options.size) + " ranks, case " + show(index) + ": ";
        CHECK_EQ(label + cluster.run(rank, collectives[index]), label + "right");
      }
    });
  }
}

// Buffers change hands from step to step, and each kind leaves them differently for the next.
TEST(protocol_runs_any_kinds_and_sizes_in_a_row) {
  for (const ClusterOptions& options : {ClusterOptions{.size = 2}, {.size = 3}}) {
    Cluster cluster(options);
    in_parallel(options.size, [&](int rank) {
      Random random(7);
      for (size_t step = 0; step < 150; ++step) {
        const CallSpec spec{.kind = kKinds.at(random.below(kKinds.size())),
                            .length = random.pick<size_t>({1, 3, 500, 4096, 4097, 5120, 9001}),
                            .salt = random.below(3)};
        CHECK_EQ(cluster.run(rank, spec), "right");
      }
    });
  }
}

TEST(protocol_reuses_its_buffers_for_small_allreduces_in_a_row) {
  Cluster cluster({.size = 3});
  in_parallel(3, [&](int rank) {
    for (size_t step = 0; step < 200; ++step) {
      CHECK_EQ(cluster.run(rank, {.length = 9, .salt = step, .in_place = true}), "right");
    }
  });
}

TEST(protocol_finishes_a_small_allreduce_in_one_exchange) {
  Cluster cluster({.background_thread = false});
  for (size_t step = 0; step < 2; ++step) {
    Call& first = cluster.start(0, {.salt = step});
    Call& second = cluster.start(1, {.salt = step});
    CHECK(!cluster.poll(0, first));
    cluster.poll(1, second);
    CHECK_EQ(second.outcome(), "right");
    cluster.poll(0, first);
    CHECK_EQ(first.outcome(), "right");
  }
}

TEST(protocol_matches_bursts_that_ranks_submit_in_different_orders) {
  Cluster cluster({.size = 3});
  in_parallel(3, [&](int rank) {
    Random shared(1);
    Random own(static_cast<uint64_t>(rank));
    std::vector<CallSpec> burst;
    // The long names spread the uncached requests over several rounds.
    for (size_t index = 0; index < 30; ++index) {
      burst.emplace_back(random_collective(shared)).name = show(index) + std::string(600, 'n');
    }
    for (int step = 0; step < 3; ++step) {
      own.shuffle(burst);
      std::vector<Call*> calls;
      for (CallSpec& spec : burst) {
        spec.salt += 3;
        calls.push_back(&cluster.start(rank, spec));
      }
      own.shuffle(calls);
      for (Call* const call : calls) CHECK_EQ(cluster.wait(rank, *call), "right");
    }
  });
}

// Each rank first waits on a set whose other member is waiting on another.
TEST(protocol_advances_overlapping_sets_while_a_rank_waits_on_one) {
  for (const Memory memory : {Memory::kOneMapping, Memory::kMemfdWithCma}) {
    Cluster cluster({.size = 3, .memory = memory, .background_thread = false});
    const std::vector<SetKey> with_next{cluster.add_set({0, 1}), cluster.add_set({1, 2}),
                                        cluster.add_set({0, 2})};
    in_parallel(3, [&](int rank) {
      const auto index = static_cast<size_t>(rank);
      for (size_t step = 0; step < 8; ++step) {
        CallSpec spec{.length = step % 2 == 0 ? 1U : 3000U, .salt = step};
        spec.set = with_next[index];
        Call& first = cluster.start(rank, spec);
        spec.set = with_next[(index + 2) % 3];
        Call& second = cluster.start(rank, spec);
        CHECK_EQ(cluster.wait(rank, first), "right");
        CHECK_EQ(cluster.wait(rank, second), "right");
      }
    });
  }
}

TEST(protocol_serves_several_threads_on_each_rank) {
  for (const bool background_thread : {false, true}) {
    Cluster cluster({.background_thread = background_thread});
    in_parallel(6, [&](int index) {
      const int rank = index % 2;
      const int thread = index / 2;
      Random random(static_cast<uint64_t>(thread));
      for (int step = 0; step < 30; ++step) {
        CallSpec spec = random_collective(random);
        spec.name = show(thread);
        if ((step + rank) % 3 != 0) {
          CHECK_EQ(cluster.run(rank, spec), "right");
          continue;
        }
        Call& call = cluster.start(rank, spec);
        CHECK(eventually([&] { return cluster.poll(rank, call); }));
        CHECK_EQ(call.outcome(), "right");
      }
    });
  }
}

// Nobody waits, so the background threads do everything, and sleep between all steps.
TEST(protocol_runs_a_chain_of_callbacks_that_reuse_one_name) {
  constexpr size_t kLinks = 100;
  std::atomic<int> finished{0};
  std::function<void(int, size_t)> submit;
  Cluster cluster({.size = 3});
  submit = [&](int rank, size_t socket) {
    Random random(socket);
    CallSpec spec = random_collective(random);
    spec.name = "link";
    Call& call = cluster.prepare(rank, spec);
    call.operation()->on_done = [&, rank, socket](Operation& /*operation*/) {
      if (CHECK_EQ(call.outcome(), "right") && socket < kLinks) {
        submit(rank, socket + 1);
      } else {
        ++finished;
      }
    };
    cluster[rank].submit(call.operation(), false);
  };
  for (int rank = 0; rank < 3; ++rank) submit(rank, 0);
  CHECK(eventually([&] { return finished.load() == 3; }));
}

TEST(protocol_lets_ranks_with_uneven_work_join_and_go_on) {
  Cluster cluster({.size = 3});
  in_parallel(3, [&](int rank) {
    for (size_t epoch = 0; epoch < 3; ++epoch) {
      std::vector<int> joined;
      for (int batch = 0; batch <= rank; joined.push_back(batch++)) {
        for (const Kind kind : {Kind::kAllreduce, Kind::kAllgather, Kind::kBroadcast}) {
          const CallSpec spec{
              .kind = kind, .length = epoch * 1000 + 1, .salt = 2, .joined = joined};
          CHECK_EQ(cluster.run(rank, spec), "right");
        }
      }
      Call& join = cluster.start(rank, {.kind = Kind::kJoin});
      CHECK_EQ(cluster.wait(rank, join), "right");
      CHECK_EQ(join.operation()->last_joined, 2);
    }
  });
}

TEST(protocol_goes_on_after_a_mismatch_whose_payloads_differ_in_size) {
  Cluster cluster({.size = 3});
  in_parallel(3, [&](int rank) {
    CHECK_EQ(cluster.run(rank, {.length = rank == 1 ? 2U : 3U}), "mismatch [0, 1, 2]");
    CHECK_EQ(cluster.run(rank, {.length = 3}), "right");
  });
}

}  // namespace
}  // namespace hvd::test
