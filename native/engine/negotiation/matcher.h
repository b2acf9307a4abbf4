#pragma once

#include <deque>
#include <map>
#include <span>
#include <tuple>
#include <vector>

#include "common/frame_queue.h"
#include "engine/negotiation/cache_bits.h"
#include "engine/negotiation/request_table.h"
#include "engine/negotiation/signature_cache.h"

namespace hvd {

// An operation that every member has submitted, or is excused from by having joined.
struct Match {
  Request* request = nullptr;  // this member's; null if it has joined
  std::optional<Signature> signature_if_joined;
  std::optional<Failure> failure;
  std::vector<bool> absent;                     // by member; empty if nobody has joined
  std::shared_ptr<const RowCounts> row_counts;  // for the kinds that have them

  const Signature& signature() const {
    return signature_if_joined ? *signature_if_joined : request->signature;
  }
};

// Decides which operations of one process set are ready. It does no I/O and reads no clock.
//
// In a round, each member gives its CacheBits and a stretch of *uncached requests*: full
// descriptions of what the cache cannot express. All members then `apply` the same input to the
// same replicated state, and so get the same matches in the same order, with no coordinator.
//
// Invariant: once any member has sent an operation uncached, every member does. So ranks that
// disagree always end up in one RequestTable, where they are compared.
class Matcher {
 public:
  Matcher(std::vector<int> ranks, size_t self, size_t cache_capacity);
  Matcher(const Matcher&) = delete;
  Matcher& operator=(const Matcher&) = delete;
  ~Matcher() = default;

  // Not between `fill_cache_bits` and `apply`. The request lives until it is matched or taken back.
  void add(Request& request);
  size_t pending() const { return pending_; }
  // Whether this member has a reason to start a round.
  bool has_news() const { return pending_ != 0 && (news_ || !outbox_.empty()); }

  void fill_cache_bits(CacheBits& cache_bits);
  ByteView take_uncached(size_t at_most) { return outbox_.pop_bytes(at_most); }
  // Appends to `matches`. Returns whether the round changed anything.
  bool apply(const CacheBits& merged, std::span<const ByteView> uncached,
             std::vector<Match>& matches);

  // A shorter way for the usual round, in which all members have just one and the same cached
  // operation. If `request` would be this member's only one, this gives its slot and the cache bits
  // that `add` and `fill_cache_bits` would. If every member then sends the same, `apply_repeat`
  // stands for those two and `apply`, and gives the row counts. Otherwise they are called after
  // all.
  std::optional<CacheBits::Slot> find_repeat(const Request& request, CacheBits& cache_bits) const;
  const std::shared_ptr<const RowCounts>& apply_repeat(const Request& request,
                                                       CacheBits::Slot slot);

  // Whether a join or an eviction in the last round may have put cached operations off to the next.
  bool postponed() const { return postponed_; }

  // Ends matching for good.
  std::vector<Request*> take_pending();

  // These describe a join that has just been matched.
  int last_joined() const { return last_joined_; }
  uint64_t unnamed_matched() const { return unnamed_matched_; }

 private:
  using Slot = CacheBits::Slot;
  using Key = std::tuple<std::optional<std::string>, uint64_t>;  // a name, or a sequence number
  using RequestTables = std::map<Key, RequestTable>;

  void send_uncached(Request& request);
  void send_unnamed(size_t count);
  void send_waiting(Slot slot);
  Request* take_waiting(Slot slot);

  void match_cached(const CacheBits& merged, std::vector<Match>& matches);
  void emit_cached(Slot slot, Request* request, std::vector<Match>& matches);
  void receive(size_t member, ByteView frame, std::vector<Match>& matches);
  void receive_join(size_t member, std::vector<Match>& matches);
  RequestTables::iterator close_if_complete(RequestTables::iterator entry,
                                            std::vector<Match>& matches);
  Request* take_sent(const std::optional<std::string>& name);

  const std::vector<int> ranks_;
  const size_t self_;

  // Equal on all members after each round.
  SignatureCache cache_;
  StackTable stacks_;
  RequestTables tables_;
  std::vector<FrameQueue> inboxes_;
  std::vector<bool> joined_;  // by member; empty if nobody has
  int last_joined_ = -1;
  uint64_t unnamed_matched_ = 0;
  bool was_out_of_step_ = false;
  bool postponed_ = false;

  // This member's pending requests. Each is in exactly one place.
  std::vector<Request*> waiting_;  // named and cached, by slot
  std::unordered_map<std::string, Request*> sent_;
  std::deque<Request*> unnamed_;  // by sequence
  size_t sent_unnamed_ = 0;       // how many at the front
  Request* join_ = nullptr;

  std::vector<uint64_t> waiting_bits_;
  size_t pending_ = 0;
  bool news_ = false;
  FrameQueue outbox_;
};

}  // namespace hvd
