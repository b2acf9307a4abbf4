// Seeded programs for the matchers of 1 to 8 members. A program is a series of *phases*, in each of
// which every member has a *script* of requests. The members submit at their own pace, and each
// match is checked against the scripts.

#include <array>

#include "tests/check.h"
#include "tests/matcher_group.h"
#include "tests/random.h"

namespace hvd::test {
namespace {

using Script = std::vector<Request>;

enum class Twist : uint8_t { kNone, kMismatch, kExtraRejected, kCounterpartRejected, kJoin };

Signature random_signature(Random& random, const std::vector<int>& ranks) {
  const Kind kind = random.one_in(2)
                        ? Kind::kAllreduce
                        : random.pick<Kind>({Kind::kAllgather, Kind::kBroadcast, Kind::kAlltoall,
                                             Kind::kReducescatter, Kind::kBarrier});
  Signature signature = signature_of(kind, {static_cast<int64_t>(random.below(2))});
  if (kind == Kind::kBroadcast) signature.root = random.pick(ranks);
  return signature;
}

class Program {
 public:
  struct Tally {
    size_t successes = 0;
    size_t failures = 0;
    size_t with_absent = 0;
    size_t unsent = 0;
  };

  Program(uint64_t seed, Tally& tally)
      : random_(seed),
        ranks_(odd_ranks(1 + (seed % 8))),
        group_(ranks_, random_.pick<size_t>({0, 1, 2, 3, 5, 64, 64})),
        budget_(random_.pick<size_t>({24, 200, ControlChannel::kHeadBytes})),
        tally_(tally) {
    for (Signature& signature : usual_) signature = random_signature(random_, ranks_);
  }

  bool run_phase() {
    write_scripts();
    std::vector<size_t> next(ranks_.size());
    for (int step = 0; CHECK(step < 100000); ++step) {
      bool all_submitted = true;
      for (size_t member = 0; member < ranks_.size(); ++member) {
        const Script& script = scripts_[member];
        for (size_t n = random_.below(4); n > 0 && next[member] < script.size(); --n) {
          group_.submit(member, script[next[member]++]);
        }
        all_submitted &= next[member] == script.size();
      }
      if (group_.round_is_due()) {
        if (!check_round(group_.hold_round([&] { return random_.below(budget_); }))) return false;
      } else if (all_submitted) {
        return CHECK(group_.idle()) && CHECK_EQ(unmatched_, 0);
      }
    }
    return false;
  }

 private:
  // Unlike the members' indices, so that the two cannot be confused.
  static std::vector<int> odd_ranks(size_t count) {
    std::vector<int> ranks = first_ranks(count);
    for (int& rank : ranks) rank = (2 * rank) + 1;
    return ranks;
  }

  // Each call has a site of its own, which tells whether the right calls were paired.
  Request new_call(size_t habit) {
    Request request;
    request.signature = random_.one_in(6) ? random_signature(random_, ranks_) : usual_.at(habit);
    request.site = site_at("train.py:" + std::to_string(++calls_));
    return request;
  }

  void write_scripts() {
    Script named;
    Script unnamed;
    for (size_t habit = 0; habit < usual_.size(); ++habit) {
      if (random_.one_in(2)) named.emplace_back(new_call(habit)).name = std::to_string(habit);
      if (!random_.one_in(3)) unnamed.push_back(new_call(random_.below(3)));
    }
    const auto twist = static_cast<Twist>(random_.below(5));
    const size_t odd_member = random_.below(ranks_.size());
    scripts_.clear();
    unmatched_ = 0;
    for (size_t member = 0; member < ranks_.size(); ++member) {
      Script own_named = named;
      Script script = unnamed;
      random_.shuffle(own_named);
      if (twist == Twist::kJoin) {
        own_named.resize(random_.below(named.size() + 1));
        script.resize(random_.below(unnamed.size() + 1));
      }
      if (member == odd_member && !script.empty()) reject_a_call(twist, script);
      for (const Request& request : own_named) {
        script.insert(script.begin() + static_cast<ptrdiff_t>(random_.below(script.size() + 1)),
                      request);
      }
      for (Request& request : script) {
        if (twist == Twist::kMismatch && member == odd_member && random_.one_in(3)) {
          request.signature = usual_.at(random_.below(3));
        }
        if (request.signature.has_row_counts()) {
          const size_t count = request.signature.kind == Kind::kAlltoall ? ranks_.size() : 1;
          request.row_counts.assign(count, (calls_ * 100) + ranks_[member]);
        }
      }
      if (twist == Twist::kJoin) script.emplace_back().signature.kind = Kind::kJoin;
      unmatched_ += script.size();
      scripts_.push_back(std::move(script));
    }
  }

  // Where the call was the counterpart of the peers', one more at the end evens the counts.
  void reject_a_call(Twist twist, Script& unnamed) {
    if (twist != Twist::kExtraRejected && twist != Twist::kCounterpartRejected) return;
    const size_t at = random_.below(unnamed.size());
    CallSite site = site_at("extra.py:1");
    if (twist == Twist::kCounterpartRejected) {
      site = unnamed[at].site;
      unnamed.erase(unnamed.begin() + static_cast<ptrdiff_t>(at));
      unnamed.push_back(new_call(0));
    }
    unnamed[at].rejected = 1;
    unnamed[at].rejected_site = site;
  }

  bool check_round(const MatcherGroup::Round& round) {
    const size_t count = round.matches.front().size();
    for (size_t member = 0; member < ranks_.size(); ++member) {
      if (!CHECK_EQ(round.matches[member].size(), count)) return false;
      if (!CHECK(round.changed[member] == round.changed.front())) return false;
    }
    for (size_t index = 0; index < count; ++index) {
      std::vector<const Match*> matches;
      matches.reserve(ranks_.size());
      for (const std::vector<Match>& own : round.matches) matches.push_back(&own[index]);
      if (!check_alike(matches) || !check_right(matches)) return false;
    }
    if (round.uncached_bytes == 0) tally_.unsent += count;
    return true;
  }

  static RowCounts counts_of(const Match& match) {
    return match.row_counts ? *match.row_counts : RowCounts();
  }

  static bool check_alike(const std::vector<const Match*>& matches) {
    const Match& first = *matches.front();
    return std::ranges::all_of(matches, [&](const Match* match) {
      return CHECK_EQ(match->failure.has_value(), first.failure.has_value()) &&
             CHECK_EQ(match->absent, first.absent) &&
             CHECK_EQ(counts_of(*match), counts_of(first)) &&
             (first.failure ? CHECK_EQ(must(match->failure).message, must(first.failure).message)
                            : CHECK(match->signature() == first.signature()));
    });
  }

  // An operation that a member had in its script was not matched without it, because every request
  // is matched in the end, and no call twice.
  bool check_right(const std::vector<const Match*>& matches) {
    const auto present = std::ranges::find_if(matches, [](const Match* m) { return m->request; });
    if (!CHECK(present != matches.end())) return false;
    const Match& match = **present;
    const Request& model = *match.request;
    const Kind kind = model.signature.kind;
    bool must_fail = false;
    for (size_t member = 0; member < ranks_.size(); ++member) {
      const Request* const request = matches[member]->request;
      const bool absent = !match.absent.empty() && match.absent[member];
      if (!CHECK_EQ(request == nullptr, absent)) return false;
      if (absent) {
        if (!CHECK(std::ranges::count(scripts_[member], model.site, &Request::site) == 0)) {
          return false;
        }
        must_fail |= kind == Kind::kAlltoall || kind == Kind::kReducescatter ||
                     (kind == Kind::kBroadcast && model.signature.root == ranks_[member]);
        continue;
      }
      --unmatched_;
      if (!CHECK(request->name == model.name && request->sequence == model.sequence)) return false;
      must_fail |= request->site != model.site || request->signature != model.signature;
      if (!match.failure && model.signature.has_row_counts() &&
          !CHECK_EQ(match.row_counts->at(member), request->row_counts)) {
        return false;
      }
    }
    ++(must_fail ? tally_.failures : tally_.successes);
    if (!match.absent.empty()) ++tally_.with_absent;
    return CHECK_EQ(match.failure.has_value(), must_fail);
  }

  Random random_;
  std::vector<int> ranks_;
  MatcherGroup group_;
  size_t budget_;
  Tally& tally_;
  std::array<Signature, 6> usual_;
  std::vector<Script> scripts_;
  size_t unmatched_ = 0;
  int64_t calls_ = 0;
};

TEST(matcher_gives_all_members_the_right_matches_in_random_programs) {
  Program::Tally tally;
  for (uint64_t seed = 0; seed < 96; ++seed) {
    Program program(seed, tally);
    for (int phase = 0; phase < 10; ++phase) {
      if (program.run_phase()) continue;
      const std::string where = "seed " + show(seed) + ", phase " + show(phase);
      check(false, where, __FILE__, __LINE__);
      return;
    }
  }
  for (const size_t count : {tally.successes, tally.failures, tally.with_absent, tally.unsent}) {
    CHECK(count > 200);
  }
}

}  // namespace
}  // namespace hvd::test
