#pragma once

#include <algorithm>
#include <deque>

#include "engine/negotiation/matcher.h"
#include "tests/requests.h"
#include "transport/channel.h"

namespace hvd::test {

// The matchers of all members of a set, with rounds held by hand.
class MatcherGroup {
 public:
  struct Round {
    std::vector<std::vector<Match>> matches;  // by member
    std::vector<bool> changed;
    size_t uncached_bytes = 0;
  };

  MatcherGroup(const std::vector<int>& ranks, size_t cache_capacity) : sequences_(ranks.size()) {
    for (size_t member = 0; member < ranks.size(); ++member) {
      matchers_.emplace_back(ranks, member, cache_capacity);
    }
  }

  size_t size() const { return matchers_.size(); }
  Matcher& operator[](size_t member) { return matchers_[member]; }

  // Numbers an unnamed request as the Registry would.
  Request& submit(size_t member, Request request) {
    if (!request.name && request.signature.kind != Kind::kJoin) {
      request.sequence = sequences_[member]++;
    }
    matchers_[member].add(requests_.emplace_back(std::move(request)));
    return requests_.back();
  }

  // As in the engine, a round needs a member with news, and an idle member does not answer.
  bool round_is_due() const {
    return std::ranges::any_of(matchers_, &Matcher::has_news) &&
           std::ranges::all_of(matchers_,
                               [](const Matcher& m) { return m.has_news() || m.pending() != 0; });
  }
  bool idle() const {
    return std::ranges::all_of(matchers_, [](const Matcher& m) { return m.pending() == 0; });
  }

  // Each member may send `budget()` bytes of uncached requests.
  template <typename Budget>
  Round hold_round(Budget budget) {
    Round round;
    CacheBits merged;
    merged.joined = true;
    std::vector<Bytes> sent;
    for (Matcher& matcher : matchers_) {
      CacheBits cache_bits;
      matcher.fill_cache_bits(cache_bits);
      merged.merge(cache_bits);
      const ByteView bytes = matcher.take_uncached(budget());
      sent.emplace_back(bytes.begin(), bytes.end());
      round.uncached_bytes += bytes.size();
    }
    const std::vector<ByteView> uncached(sent.begin(), sent.end());
    for (size_t member = 0; member < size(); ++member) {
      std::vector<Match>& matches = round.matches.emplace_back();
      round.changed.push_back(matchers_[member].apply(merged, uncached, matches));
      if (!matches.empty() && matches.back().signature().kind == Kind::kJoin) {
        sequences_[member] = matchers_[member].unnamed_matched();
      }
    }
    return round;
  }

 private:
  std::deque<Matcher> matchers_;
  std::deque<Request> requests_;
  std::vector<uint64_t> sequences_;
};

}  // namespace hvd::test
