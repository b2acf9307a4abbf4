#include "engine/monitor/stall.h"

#include "tests/check.h"
#include "tests/requests.h"

namespace hvd::test {
namespace {

using Ranks = std::vector<int>;
using Views = std::vector<RankView>;

constexpr StallLimits kLimits{.warning = 10, .deadlock = 60, .any_wait = 0};

RankView busy() {
  RankView view;
  view.status.emplace().quiet_seconds = 3600;
  return view;
}

RankView blocked(char name, Ranks members, double seconds) {
  RankView view;
  Status& status = view.status.emplace();
  Status::Entry& entry = status.entries.emplace_back();
  entry.key = static_cast<unsigned char>(name);
  entry.members = std::move(members);
  entry.name = {'\'', name, '\''};
  entry.call = "barrier";
  entry.site = std::string(1, name) + ".py:7";
  entry.blocking = 1;
  entry.seconds = seconds;
  status.keys = {entry.key};
  status.quiet_seconds = seconds;
  return view;
}

RankView silent(RankView view, double seconds) {
  view.silent_seconds = seconds;
  return view;
}

Status::Entry& entry_of(RankView& view) { return must(view.status).entries.at(0); }

std::string outcome(size_t self, const Views& views, const StallLimits& limits = kLimits) {
  const std::optional<Diagnosis> diagnosis = diagnose(self, views, limits);
  if (!diagnosis) return "nothing";
  return (diagnosis->fatal ? "error " : "warning ") + show(diagnosis->missing);
}

Views crossed(double seconds) {
  return {blocked('a', {0, 1}, seconds), blocked('b', {0, 1}, seconds)};
}

TEST(stall_of_crossed_names_warns_and_then_fails) {
  CHECK_EQ(outcome(0, crossed(9)), "nothing");
  CHECK_EQ(outcome(0, crossed(10)), "warning [1]");
  CHECK_EQ(outcome(1, crossed(59)), "warning [0]");
  CHECK_EQ(outcome(0, crossed(60)), "error [0, 1]");
}

TEST(stall_limits_of_zero_are_off) {
  CHECK_EQ(outcome(0, crossed(999), {.warning = 10, .deadlock = 0, .any_wait = 0}), "warning [1]");
  CHECK_EQ(outcome(0, crossed(59), {.warning = 0, .deadlock = 60, .any_wait = 0}), "nothing");
}

TEST(stall_in_a_cycle_of_sets_fails_its_ranks_and_those_that_wait_for_them) {
  const Views views{blocked('a', {0, 1}, 60), blocked('b', {1, 2}, 60), blocked('c', {0, 2}, 60),
                    blocked('d', {2, 3, 4}, 60), busy()};
  for (size_t rank = 0; rank < 4; ++rank) CHECK_EQ(outcome(rank, views), "error [0, 1, 2]");
  CHECK_EQ(outcome(4, views), "nothing");
}

TEST(stall_in_a_chain_to_a_busy_rank_only_warns_unless_there_is_a_limit) {
  const Views views{blocked('a', {0, 1}, 3600), blocked('b', {1, 2}, 3600),
                    blocked('c', {2, 3}, 3600), busy()};
  CHECK_EQ(outcome(0, views), "warning [1]");
  CHECK_EQ(outcome(2, views), "warning [3]");
  CHECK(mentions(must(diagnose(0, views, kLimits)).table, "busy outside hvdlib"));
  CHECK_EQ(outcome(0, views, {.warning = 10, .deadlock = 60, .any_wait = 3600}), "error [1]");
}

TEST(stall_is_no_deadlock_while_a_rank_in_the_cycle_can_still_act) {
  Views polling = crossed(100);
  entry_of(polling[1]).blocking = 0;
  CHECK_EQ(outcome(0, polling), "warning [1]");
  Views active = crossed(100);
  must(active[1].status).quiet_seconds = 1;
  CHECK_EQ(outcome(0, active), "warning [1]");
}

TEST(stall_blames_an_unresponsive_rank_whatever_it_said_last) {
  for (const RankView& last : {RankView(), busy(), blocked('a', {0, 1}, 1)}) {
    CHECK_EQ(outcome(0, {blocked('a', {0, 1}, 10), silent(last, 5)}), "warning [1]");
    const Views views{blocked('a', {0, 1}, 60), silent(last, 55)};
    CHECK_EQ(outcome(0, views), "error [1]");
    CHECK(mentions(must(diagnose(0, views, kLimits)).table, "unresponsive"));
  }
}

TEST(stall_does_not_end_the_job_for_one_late_answer) {
  CHECK_EQ(outcome(0, {blocked('a', {0, 1}, 3600), silent(busy(), 5)}), "warning [1]");
}

TEST(stall_ignores_a_transfer_while_its_data_moves) {
  Views views{blocked('a', {0, 1}, 100), busy()};
  entry_of(views[0]).matched = 1;
  must(views[0].status).quiet_seconds = 1;
  CHECK_EQ(outcome(0, views), "nothing");
  must(views[0].status).quiet_seconds = 100;
  CHECK_EQ(outcome(0, views), "warning []");
  views[1].silent_seconds = 90;
  CHECK_EQ(outcome(0, views), "error [1]");
}

TEST(stall_excuses_a_joined_rank_in_the_global_set_alone) {
  Views views{blocked('a', {0, 1, 2}, 100), blocked('j', {0, 1, 2}, 100), busy()};
  must(views[1].status).joined = 1;
  CHECK_EQ(outcome(0, views), "warning [2]");
  entry_of(views[0]).set = 1;
  CHECK_EQ(outcome(0, views), "error [0, 1]");
}

TEST(stall_does_not_wait_for_a_rank_that_has_left) {
  Views views{blocked('a', {0, 1, 2}, 100), silent(RankView(), 100), busy()};
  views[1].exited = true;
  CHECK_EQ(outcome(0, views), "warning [2]");
}

TEST(stall_table_folds_equal_ranks_and_the_lowest_of_them_prints_it) {
  Views views(4, blocked('a', {0, 1, 2, 3}, 12));
  views[3] = blocked('b', {0, 1, 2, 3}, 12);
  must(views[3].status).recent = {"first", "second"};
  const Diagnosis diagnosis = must(diagnose(0, views, kLimits));
  CHECK_EQ(diagnosis.headline, "rank 0 has waited 12 s in barrier ('a') at a.py:7 for rank 3");
  CHECK_EQ(diagnosis.table,
           "\n  who        name  operation  called at  missing"
           "\n  ranks 0-2  'a'   barrier    a.py:7     rank 3"
           "\n  rank 3     'b'   barrier    b.py:7     ranks 0-2"
           "\nLast operations of rank 3, oldest first:\n  first\n  second");
  for (size_t rank = 0; rank < views.size(); ++rank) {
    CHECK_EQ(must(diagnose(rank, views, kLimits)).prints_table, rank == 0 || rank == 3);
  }
}

}  // namespace
}  // namespace hvd::test
