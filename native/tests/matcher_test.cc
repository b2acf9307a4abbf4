#include "tests/check.h"
#include "tests/matcher_group.h"
#include "tests/random.h"

namespace hvd::test {
namespace {

struct Outcome {
  size_t rounds = 0;
  size_t uncached_bytes = 0;
  std::vector<Match> matches;  // of member 0
};

Outcome run_rounds(MatcherGroup& group) {
  Outcome outcome;
  while (group.round_is_due() && CHECK(++outcome.rounds < 1000)) {
    MatcherGroup::Round round = group.hold_round([] { return ControlChannel::kHeadBytes; });
    outcome.uncached_bytes += round.uncached_bytes;
    for (Match& match : round.matches.front()) outcome.matches.push_back(std::move(match));
  }
  return outcome;
}

Request unnamed(Signature signature, const std::string& site = "train.py:1") {
  Request request;
  request.signature = std::move(signature);
  request.site = site_at(site);
  return request;
}

Request named(const std::string& name, Signature signature) {
  Request request = unnamed(std::move(signature));
  request.name = name;
  return request;
}

Request after_rejection(Request request, const std::string& site) {
  request.rejected = 1;
  request.rejected_site = site_at(site);
  return request;
}

void submit_everywhere(MatcherGroup& group, const Request& request) {
  for (size_t member = 0; member < group.size(); ++member) group.submit(member, request);
}

Outcome run_everywhere(MatcherGroup& group, const Request& request) {
  submit_everywhere(group, request);
  return run_rounds(group);
}

std::vector<bool> failures(const Outcome& outcome) {
  std::vector<bool> failed;
  failed.reserve(outcome.matches.size());
  for (const Match& match : outcome.matches) failed.push_back(match.failure.has_value());
  return failed;
}

TEST(matcher_needs_one_round_and_no_uncached_requests_for_a_repeated_step) {
  Random random(1);
  std::vector<int> layers = first_ranks(70);
  for (size_t size = 1; size <= 8; ++size) {
    MatcherGroup group(first_ranks(size), layers.size() + 3);
    for (int step = 0; step < 3; ++step) {
      for (size_t member = 0; member < size; ++member) {
        random.shuffle(layers);
        for (const int layer : layers) {
          group.submit(member, named(std::to_string(layer), allreduce_of(layer)));
        }
        for (int index = 0; index < 6; ++index) {
          group.submit(member, unnamed(allreduce_of(index % 3)));
        }
      }
      const Outcome outcome = run_rounds(group);
      CHECK_EQ(failures(outcome), std::vector<bool>(layers.size() + 6, false));
      if (step == 0) continue;
      CHECK_EQ(outcome.rounds, 1);
      CHECK_EQ(outcome.uncached_bytes, 0);
    }
  }
}

TEST(matcher_moves_the_unnamed_window_without_new_submissions) {
  MatcherGroup group(first_ranks(2), 4);
  const Request request = unnamed(allreduce_of(1));
  const size_t count = (2 * CacheBits::kWindow) + 1;
  run_everywhere(group, request);
  for (size_t index = 0; index < count; ++index) submit_everywhere(group, request);
  const Outcome outcome = run_rounds(group);
  CHECK_EQ(outcome.rounds, 3);
  CHECK_EQ(outcome.uncached_bytes, 0);
  if (!CHECK_EQ(outcome.matches.size(), count)) return;
  for (size_t index = 0; index < count; ++index) {
    CHECK_EQ(outcome.matches[index].request->sequence, index + 1);
  }
}

TEST(matcher_keeps_a_recurring_name_cached_among_names_used_once) {
  MatcherGroup group(first_ranks(2), 4);
  const Request recurring = named("loss", allreduce_of(1));
  run_everywhere(group, recurring);
  for (int step = 0; step < 20; ++step) {
    CHECK_EQ(run_everywhere(group, recurring).uncached_bytes, 0);
    run_everywhere(group, named(std::to_string(step), allreduce_of(1)));
  }
}

TEST(matcher_finds_a_waiting_operation_whose_slot_was_evicted) {
  MatcherGroup group(first_ranks(2), 1);
  const Request early = named("early", allreduce_of(1));
  run_everywhere(group, early);
  const Request& waiting = group.submit(0, early);
  CHECK_EQ(run_everywhere(group, named("other", allreduce_of(1))).matches.size(), 1);
  // This has the slot now, and must not pair with what waited there.
  group.submit(1, named("other", allreduce_of(1)));
  CHECK(run_rounds(group).matches.empty());
  group.submit(1, early);
  const Outcome outcome = run_rounds(group);
  CHECK(outcome.matches.size() == 1 && outcome.matches.front().request == &waiting);
}

TEST(matcher_compares_every_part_of_a_signature_that_is_cached) {
  using Change = void (*)(Signature&);
  const std::vector<std::pair<std::string, Change>> changes{
      {"kind", [](Signature& s) { s.kind = Kind::kReducescatter; }},
      {"number of tensors", [](Signature& s) { s.tensors.emplace_back(); }},
      {"dtype", [](Signature& s) { s.tensors.front().dtype = DType::kInt32; }},
      {"shape", [](Signature& s) { s.tensors.front().shape.push_back(1); }},
      {"op", [](Signature& s) { s.op = ReduceOp::kMax; }},
      {"root", [](Signature& s) { s.root = 5; }},
      {"scale", [](Signature& s) { s.prescale = 2; }},
      {"scale", [](Signature& s) { s.postscale = 2; }},
      {"call site", [](Signature& s) { s.strict_site = "other.py:2"; }}};
  for (const auto& [what, change] : changes) {
    for (const Request& usual : {named("x", allreduce_of(4)), unnamed(allreduce_of(4))}) {
      MatcherGroup group({2, 5, 9}, 8);
      Request odd = usual;
      change(odd.signature);
      run_everywhere(group, odd);
      run_everywhere(group, usual);
      group.submit(0, usual);
      group.submit(1, odd);
      group.submit(2, usual);
      const Failure failure = must(run_rounds(group).matches.at(0).failure);
      CHECK(failure.kind == FailureKind::kMismatch);
      CHECK(mentions(failure.message, "disagree on the " + what));
      CHECK(mentions(failure.message, "ranks 2, 9: ") && mentions(failure.message, "rank 5: "));
    }
  }
}

TEST(matcher_stays_in_step_after_an_extra_rejected_call) {
  MatcherGroup group(first_ranks(2), 8);
  const Request request = unnamed(allreduce_of(1));
  run_everywhere(group, request);
  group.submit(0, after_rejection(request, "train.py:9"));
  group.submit(1, request);
  CHECK_EQ(failures(run_rounds(group)), std::vector{false});
  CHECK_EQ(run_everywhere(group, request).uncached_bytes, 0);
}

TEST(matcher_does_not_pair_the_next_iteration_of_a_loop_with_a_rejected_one) {
  MatcherGroup group(first_ranks(2), 8);
  const Request request = unnamed(allreduce_of(1), "train.py:4");
  run_everywhere(group, request);
  group.submit(0, after_rejection(request, "train.py:4"));
  group.submit(1, request);
  CHECK_EQ(failures(run_rounds(group)), std::vector{true});
}

// The second pair is sent uncached by both at once, and the first at first by one member alone.
TEST(matcher_does_not_pair_a_new_signature_that_follows_a_rejected_call) {
  MatcherGroup group(first_ranks(2), 8);
  run_everywhere(group, unnamed(allreduce_of(1)));
  group.submit(0, after_rejection(unnamed(allreduce_of(1), "train.py:2"), "train.py:1"));
  group.submit(0, unnamed(allreduce_of(2), "train.py:3"));
  group.submit(1, unnamed(allreduce_of(1), "train.py:1"));
  group.submit(1, unnamed(allreduce_of(2), "train.py:2"));
  CHECK_EQ(failures(run_rounds(group)), (std::vector{true, true}));
}

TEST(matcher_hands_back_each_pending_request_once) {
  MatcherGroup group(first_ranks(2), 8);
  run_everywhere(group, named("cached", allreduce_of(1)));
  std::vector<Request*> submitted{&group.submit(0, named("cached", allreduce_of(1))),
                                  &group.submit(0, named("new", allreduce_of(1))),
                                  &group.submit(0, unnamed(allreduce_of(1)))};
  std::vector<Request*> before_join{&group.submit(1, named("other", allreduce_of(1))),
                                    &group.submit(1, unnamed(signature_of(Kind::kJoin)))};
  CHECK(std::ranges::is_permutation(group[0].take_pending(), submitted));
  CHECK(std::ranges::is_permutation(group[1].take_pending(), before_join));
  CHECK(group.idle());
}

TEST(matcher_caches_gathers_with_every_members_row_counts) {
  for (const std::optional<std::string>& name : {std::optional<std::string>(), {"rows"}}) {
    MatcherGroup group(first_ranks(3), 16);
    // Gives the bytes of uncached requests that it took.
    const auto gather = [&](const RowCounts& counts) {
      for (size_t member = 0; member < 3; ++member) {
        Request request;
        request.signature = signature_of(Kind::kAllgather, {TensorType::kAnyRows});
        request.name = name;
        request.row_counts = counts[member];
        group.submit(member, request);
      }
      size_t bytes = 0;
      while (!group.idle() && CHECK(group.round_is_due())) {
        const MatcherGroup::Round round = group.hold_round([] { return size_t{4096}; });
        bytes += round.uncached_bytes;
        for (const std::vector<Match>& matches : round.matches) {
          for (const Match& match : matches) CHECK_EQ(*match.row_counts, counts);
        }
      }
      return bytes;
    };
    CHECK(gather({{1}, {2}, {3}}) != 0);
    CHECK(gather({{1}, {2}, {3}}) == 0);
    CHECK(gather({{1}, {2}, {4}}) != 0);
    CHECK(gather({{1}, {2}, {4}}) == 0);
    gather({{1}, {2}, {3}});
    CHECK(gather({{1}, {2}, {3}}) == 0);
  }
}

}  // namespace
}  // namespace hvd::test
