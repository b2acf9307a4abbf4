#include "algorithms/store_choice.h"

#include "tests/check.h"

namespace hvd::test {
namespace {

constexpr size_t kBytes = size_t{1} << 20;

// How many of the runs stream, where the two ways take these nanoseconds a byte.
int streams_among(int runs, StoreChoice& choice, size_t bytes, double streaming, double cached) {
  int streams = 0;
  for (int run = 0; run < runs; ++run) {
    const bool streamed = choice.should_stream(bytes);
    choice.note(bytes, streamed, (streamed ? streaming : cached) * 1e-9);
    streams += streamed ? 1 : 0;
  }
  return streams;
}

TEST(store_choice_tries_both_ways_and_then_the_loser_only_rarely) {
  StoreChoice choice;
  CHECK_EQ(streams_among(6, choice, kBytes, 1, 3), 3);
  CHECK_EQ(streams_among(256, choice, kBytes, 1, 3), 254);
}

TEST(store_choice_learns_each_size_apart_and_counts_the_readers_cost) {
  StoreChoice choice;
  streams_among(6, choice, kBytes, 1, 3);
  streams_among(6, choice, 2 * kBytes, 1, 1.5);
  CHECK_EQ(streams_among(10, choice, kBytes, 1, 3), 10);
  CHECK_EQ(streams_among(10, choice, 2 * kBytes, 1, 1.5), 0);
}

TEST(store_choice_ignores_one_slow_run_but_follows_a_lasting_change) {
  StoreChoice choice;
  streams_among(6, choice, kBytes, 1, 0.5);
  streams_among(1, choice, kBytes, 1, 1000);
  CHECK_EQ(streams_among(10, choice, kBytes, 1, 0.5), 0);
  streams_among(20, choice, kBytes, 1, 4);
  CHECK_EQ(streams_among(10, choice, kBytes, 1, 4), 10);
  streams_among(128, choice, kBytes, 1, 0.5);
  CHECK_EQ(streams_among(10, choice, kBytes, 1, 0.5), 0);
}

}  // namespace
}  // namespace hvd::test
