#include "backends/path_choice.h"

#include "tests/check.h"

namespace hvd::test {
namespace {

constexpr size_t kBytes = size_t{1} << 20;

// How many of the runs read the peers, where the two paths take these times.
int reads_among(int runs, PathChoice& choice, size_t bytes, double reading, double channel) {
  int reads = 0;
  for (int run = 0; run < runs; ++run) {
    const bool read = choice.should_read(bytes);
    choice.note(bytes, read, read ? reading : channel);
    reads += read ? 1 : 0;
  }
  return reads;
}

TEST(path_choice_tries_both_paths_and_then_the_loser_only_rarely) {
  PathChoice choice;
  CHECK_EQ(reads_among(1, choice, kBytes, 1, 2), 1);
  CHECK_EQ(reads_among(5, choice, kBytes, 1, 2), 2);
  CHECK_EQ(reads_among(128, choice, kBytes, 1, 2), 126);
}

TEST(path_choice_learns_each_size_apart) {
  PathChoice choice;
  reads_among(6, choice, kBytes, 1, 2);
  reads_among(6, choice, 2 * kBytes, 2, 1);
  CHECK_EQ(reads_among(10, choice, kBytes, 1, 2), 10);
  CHECK_EQ(reads_among(10, choice, 2 * kBytes, 2, 1), 0);
}

TEST(path_choice_ignores_one_slow_run_but_follows_a_lasting_change) {
  PathChoice choice;
  reads_among(6, choice, kBytes, 1, 2);
  reads_among(1, choice, kBytes, 1000, 2);
  CHECK_EQ(reads_among(10, choice, kBytes, 1, 2), 10);
  reads_among(10, choice, kBytes, 4, 2);
  CHECK_EQ(reads_among(10, choice, kBytes, 4, 2), 0);
  reads_among(64, choice, kBytes, 1, 2);
  CHECK_EQ(reads_among(10, choice, kBytes, 1, 2), 10);
}

}  // namespace
}  // namespace hvd::test
