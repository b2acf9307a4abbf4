// Messages between engines whose threads race, beside collectives and up to a rank's end.

#include <algorithm>
#include <array>
#include <deque>

#include "tests/cluster.h"
#include "tests/random.h"
#include "tests/requests.h"

namespace hvd::test {
namespace {

constexpr std::array<size_t, 5> kMessageLengths{0, 1, 700, 20'000, 150'000};

struct Message {
  Message(Kind kind, int peer, int64_t tag, size_t length, double value) : values(length, value) {
    operation->signature.kind = kind;
    operation->signature.root = peer;
    operation->signature.tensors = {{DType::kFloat64, {static_cast<int64_t>(length)}}};
    operation->tag = tag;
    auto* const data = reinterpret_cast<std::byte*>(values.data());
    operation->buffers = {{.in = data, .out = kind == Kind::kRecv ? data : nullptr}};
  }

  bool holds(double value) const {
    return std::ranges::all_of(values, [value](double own) { return own == value; });
  }
  // Returns whether it has succeeded.
  bool wait(Engine& engine) const {
    const auto deadline = std::chrono::steady_clock::now() + kTimeout;
    const auto is_late = [&] { return !CHECK(std::chrono::steady_clock::now() < deadline); };
    if (!engine.wait(*operation, is_late)) engine.abort("hung");
    return !operation->failure;
  }

  std::vector<double> values;
  std::shared_ptr<Operation> operation = std::make_shared<Operation>();
};

ClusterOptions three_ranks(Memory memory) {
  return {.size = 3, .memory = memory, .hosts = {0, 1, 0}};
}

// All ranks draw the same messages, and each starts its sides of them.
void exchange_at_random(Cluster& cluster, int rank, uint64_t seed) {
  Random random(seed);
  std::deque<std::pair<Message, double>> own;
  for (size_t index = 0; index < 40; ++index) {
    const auto from = static_cast<int>(random.below(3));
    const auto to = static_cast<int>(random.below(3));
    const auto tag = static_cast<int64_t>(random.below(2));
    const size_t length = kMessageLengths.at(random.below(kMessageLengths.size()));
    const bool synchronous = random.below(2) == 0;
    const auto value = static_cast<double>(index);
    for (const Kind kind : {Kind::kSend, Kind::kRecv}) {
      const bool sends = kind == Kind::kSend;
      if (rank != (sends ? from : to)) continue;
      own.emplace_back(Message(kind, sends ? to : from, tag, length, sends ? value : -1), value);
      own.back().first.operation->synchronous = synchronous;
      cluster[rank].submit(own.back().first.operation, false);
    }
    if (index % 16 == 0) CHECK_EQ(cluster.run(rank, {.length = 2000, .salt = index}), "right");
  }
  for (const auto& [message, value] : own)
    CHECK(message.wait(cluster[rank]) && message.holds(value));
}

TEST(messages_arrive_in_order_beside_collectives) {
  for (const Memory memory : {Memory::kOneMapping, Memory::kMemfd, Memory::kNetwork}) {
    Cluster cluster(three_ranks(memory));
    for (uint64_t seed = 0; seed < 3; ++seed) {
      in_parallel(3, [&](int rank) { exchange_at_random(cluster, rank, seed); });
    }
  }
}

// Whatever the sender was told had succeeded, the receiver gets; and nothing waits for ever.
TEST(messages_outlive_a_sender_that_aborts_at_any_step) {
  for (const Memory memory : {Memory::kOneMapping, Memory::kNetwork}) {
    for (size_t steps = 0; steps < 12; ++steps) {
      ClusterOptions options = three_ranks(memory);
      options.background_thread = false;
      Cluster cluster(options);
      std::deque<Message> sends;
      std::deque<Message> receives;
      for (const size_t length : {size_t{10}, size_t{150'000}, size_t{700}}) {
        cluster[1].submit(sends.emplace_back(Kind::kSend, 0, 0, length, 5).operation, false);
        cluster[0].submit(receives.emplace_back(Kind::kRecv, 1, 0, length, 0).operation, false);
      }
      for (size_t step = 0; step < steps; ++step) {
        cluster[static_cast<int>(step % 2)].poll(*(step % 2 == 0 ? receives : sends)[1].operation);
      }
      cluster[1].abort("gave up");
      for (size_t index = 0; index < sends.size(); ++index) {
        sends[index].values = std::vector<double>();
        const bool has_arrived = receives[index].wait(cluster[0]);
        CHECK(has_arrived ? receives[index].holds(5) : sends[index].operation->failure != nullptr);
      }
    }
  }
}

TEST(leaving_a_set_ends_what_all_had_submitted_and_nothing_else) {
  for (const Memory memory : {Memory::kOneMapping, Memory::kNetwork}) {
    Cluster cluster(three_ranks(memory));
    const SetKey set = cluster.add_set({0, 1});
    std::array messages{Message(Kind::kSend, 1, 0, 150'000, 5),
                        Message(Kind::kRecv, 0, 0, 150'000, 0)};
    std::array<Call*, 2> calls{};
    for (size_t rank = 0; rank < 2; ++rank) {
      messages.at(rank).operation->set = set;
      cluster[static_cast<int>(rank)].submit(messages.at(rank).operation, false);
      calls.at(rank) = &cluster.start(static_cast<int>(rank), {.length = 5000, .set = set});
    }
    cluster[0].leave_set(set, "left", [] { return false; });
    CHECK(messages[0].wait(cluster[0]) && messages[1].wait(cluster[1]) && messages[1].holds(5));
    CHECK_EQ(cluster.wait(1, *calls[1]), "right");
    CHECK_EQ(cluster.run(1, {.set = set}), "lost [0]");
    in_parallel(3, [&](int rank) { CHECK_EQ(cluster.run(rank, {}), "right"); });
  }
}

TEST(a_timeout_names_the_missing_rank_and_closes_its_set) {
  Cluster cluster({.size = 3, .long_sleeps = false});
  const SetKey set = cluster.add_set({0, 2});
  Call& call = cluster.prepare(0, {.set = set});
  call.operation()->timeout = 0.01;
  cluster[0].submit(call.operation(), true);
  cluster.wait(0, call);
  const Failure& failure = *call.operation()->failure;
  CHECK(failure.kind == FailureKind::kStall && failure.ranks == std::vector{2});
  // Until it has heard of that, rank 2 can rightly finish with the data that rank 0 had posted.
  const Message unsent(Kind::kRecv, 0, 0, 1, 0);
  unsent.operation->set = set;
  cluster[2].submit(unsent.operation, true);
  CHECK(!unsent.wait(cluster[2]));
  CHECK_EQ(cluster.run(2, {.set = set}), "lost [0]");
  in_parallel(3, [&](int rank) { CHECK_EQ(cluster.run(rank, {}), "right"); });
}

}  // namespace
}  // namespace hvd::test
