#include "engine/negotiation/matcher.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "engine/operations/describe.h"

namespace hvd {
namespace {

constexpr size_t kWordBits = 64;

uint64_t bit_of(size_t slot) { return uint64_t{1} << (slot % kWordBits); }

struct UncachedRequest {
  uint8_t named = 0;
  std::string name;
  uint64_t sequence = 0;
  RequestInfo info;
  std::vector<int64_t> row_counts;
  bool only_set = true;
  uint64_t stack_digest = 0;
  std::vector<CallFrame> frames;  // unless the members know them

  static void fields(auto& self, auto visit) {
    visit(self.named, self.name, self.sequence, self.info, self.row_counts, self.only_set,
          self.stack_digest, self.frames);
  }
};

bool is_valid(const UncachedRequest& uncached, size_t members) {
  const Signature& signature = uncached.info.signature;
  const auto is_count = [](int64_t length) { return length >= 0; };
  const auto is_tensor = [&](const TensorType& type) {
    const ptrdiff_t rows = signature.has_row_counts() ? 1 : 0;
    const bool needs_rows = rows != 0 || signature.kind == Kind::kReducescatter;
    return static_cast<size_t>(type.dtype) < kDTypes.size() &&
           !(needs_rows && type.shape.empty()) &&
           std::all_of(type.shape.begin() + rows, type.shape.end(), is_count);
  };
  size_t row_counts = signature.kind == Kind::kAllgather ? signature.tensors.size() : 0;
  if (runs_as(signature.kind) == Kind::kAlltoall) row_counts = members;
  const size_t expected = signature.expected_counts;
  return !is_message(signature.kind) && signature.op <= ReduceOp::kXor &&
         (expected == 0 || (expected == members && row_counts != 0)) &&
         uncached.row_counts.size() == row_counts + expected &&
         std::ranges::all_of(uncached.row_counts, is_count) &&
         std::ranges::all_of(signature.tensors, is_tensor);
}

}  // namespace

Matcher::Matcher(std::vector<int> ranks, size_t self, size_t cache_capacity)
    : ranks_(std::move(ranks)),
      self_(self),
      cache_(cache_capacity, self,
             [this](Slot slot) {
               send_waiting(slot);
               postponed_ = true;
             }),
      inboxes_(ranks_.size()) {}

void Matcher::add(Request& request) {
  ++pending_;
  news_ = true;
  if (request.signature.kind == Kind::kJoin) {
    // From the join on, this member's cache bits say nothing, so its real requests go ahead of it.
    for (size_t slot = 0; slot < waiting_.size(); ++slot) send_waiting(static_cast<Slot>(slot));
    send_unnamed(unnamed_.size());
    join_ = &request;
    send_uncached(request);
  } else if (!request.name) {
    unnamed_.push_back(&request);
  } else if (const std::optional<Slot> slot = cache_.find(request)) {
    if (*slot >= waiting_.size()) {
      waiting_.resize(*slot + size_t{1});
      waiting_bits_.resize(pieces_in(waiting_.size(), kWordBits));
    }
    waiting_[*slot] = &request;
    waiting_bits_[*slot / kWordBits] |= bit_of(*slot);
  } else {
    send_uncached(request);
  }
}

void Matcher::send_uncached(Request& request) {
  if (request.name) sent_.emplace(*request.name, &request);
  const bool is_new = request.stack && !stacks_.contains(request.stack->digest);
  outbox_.push_frame(UncachedRequest{
      .named = static_cast<uint8_t>(request.name.has_value()),
      .name = request.name.value_or(""),
      .sequence = request.sequence,
      .info = {.signature = request.signature,
               .site = text_of(request.site),
               .rejected = request.rejected,
               .rejected_site = request.rejected_site ? *request.rejected_site : ""},
      .row_counts = request.row_counts,
      .only_set = request.only_set,
      .stack_digest = request.stack_digest(),
      .frames = is_new ? request.stack->frames : std::vector<CallFrame>()});
}

// Always the oldest, so that their request tables close in order and none slips past one that
// fails.
void Matcher::send_unnamed(size_t count) {
  for (; sent_unnamed_ < count; ++sent_unnamed_) send_uncached(*unnamed_[sent_unnamed_]);
}

void Matcher::send_waiting(Slot slot) {
  if (Request* const request = take_waiting(slot)) send_uncached(*request);
}

Request* Matcher::take_waiting(Slot slot) {
  if (slot >= waiting_.size()) return nullptr;
  waiting_bits_[slot / kWordBits] &= ~bit_of(slot);
  return std::exchange(waiting_[slot], nullptr);
}

void Matcher::fill_cache_bits(CacheBits& cache_bits) {
  news_ = false;
  cache_bits.joined = !joined_.empty() && joined_[self_];
  cache_bits.diverged = false;
  cache_bits.named = waiting_bits_;
  while (!cache_bits.named.empty() && cache_bits.named.back() == 0) cache_bits.named.pop_back();

  cache_bits.unnamed.clear();
  const size_t window = std::min(unnamed_.size(), CacheBits::kWindow);
  for (size_t index = sent_unnamed_; index < window; ++index) {
    const Request& request = *unnamed_[index];
    const std::optional<Slot> slot = cache_.find(request);
    if (!slot || request.rejected != 0 || was_out_of_step_ ||
        tables_.contains({std::nullopt, request.sequence})) {
      send_unnamed(index + 1);
    } else {
      cache_bits.unnamed.push_back(*slot);
    }
  }
  if (sent_unnamed_ != 0) cache_bits.unnamed.clear();
}

std::optional<Matcher::Slot> Matcher::find_repeat(const Request& request,
                                                  CacheBits& cache_bits) const {
  if (pending_ != 0 || !outbox_.empty() || !tables_.empty() || !joined_.empty() ||
      request.rejected != 0 || was_out_of_step_) {
    return std::nullopt;
  }
  const std::optional<Slot> slot = cache_.find(request);
  if (!slot) return std::nullopt;
  cache_bits.joined = cache_bits.diverged = false;
  cache_bits.named.clear();
  cache_bits.unnamed.clear();
  if (request.name) {
    cache_bits.named.resize(*slot / kWordBits);
    cache_bits.named.push_back(bit_of(*slot));
  } else {
    cache_bits.unnamed.push_back(*slot);
  }
  return slot;
}

const std::shared_ptr<const RowCounts>& Matcher::apply_repeat(const Request& request, Slot slot) {
  postponed_ = false;
  if (!request.name) ++unnamed_matched_;
  return cache_.use(slot).row_counts;
}

bool Matcher::apply(const CacheBits& merged, std::span<const ByteView> uncached,
                    std::vector<Match>& matches) {
  const size_t earlier = matches.size();
  postponed_ = false;
  match_cached(merged, matches);
  bool changed = merged.diverged;
  for (size_t member = 0; member < ranks_.size(); ++member) {
    if (uncached[member].empty()) continue;
    changed = true;
    inboxes_[member].push_bytes(uncached[member]);
    while (const std::optional<ByteView> frame = inboxes_[member].pop_frame()) {
      receive(member, *frame, matches);
    }
  }
  changed |= matches.size() != earlier;
  // The window has moved, or may now hold an operation that a peer has sent uncached.
  news_ |= changed && !unnamed_.empty();
  return changed;
}

void Matcher::match_cached(const CacheBits& merged, std::vector<Match>& matches) {
  const bool excused = !joined_.empty() && joined_[self_];
  for (size_t word = 0; word < merged.named.size(); ++word) {
    for (uint64_t bits = merged.named[word]; bits != 0; bits &= bits - 1) {
      const auto slot =
          static_cast<Slot>((word * kWordBits) + static_cast<size_t>(std::countr_zero(bits)));
      Request* const request = take_waiting(slot);
      require_valid(excused || request != nullptr);
      emit_cached(slot, request, matches);
    }
  }
  require_valid(excused || merged.unnamed.size() + (merged.diverged ? 1 : 0) <= unnamed_.size());
  for (const Slot slot : merged.unnamed) {
    emit_cached(slot, excused ? nullptr : unnamed_.front(), matches);
    if (!excused) unnamed_.pop_front();
    ++unnamed_matched_;
  }
  if (merged.diverged && !excused) send_unnamed(1);
}

void Matcher::emit_cached(Slot slot, Request* request, std::vector<Match>& matches) {
  const auto& [signature, row_counts] = cache_.use(slot);
  Match& match = matches.emplace_back();
  match.request = request;
  match.row_counts = row_counts;
  if (request != nullptr) {
    --pending_;
  } else {
    match.signature_if_joined = signature;
  }
  if (joined_.empty()) return;
  match.absent = joined_;
  match.failure = find_join_error(signature, joined_, ranks_);
}

void Matcher::receive(size_t member, ByteView frame, std::vector<Match>& matches) {
  auto uncached = Reader(frame).get<UncachedRequest>();
  require_valid(is_valid(uncached, ranks_.size()));
  if (uncached.info.signature.kind == Kind::kJoin) {
    receive_join(member, matches);
    return;
  }
  Key key{std::nullopt, uncached.sequence};
  if (uncached.named != 0) {
    cache_.forget(uncached.name);
    key = {std::move(uncached.name), 0};
  }
  const auto table = tables_.try_emplace(std::move(key), ranks_).first;
  table->second.add(member, std::move(uncached.info), std::move(uncached.row_counts));
  if (uncached.named == 0) {
    CallStack stack{.digest = uncached.stack_digest, .frames = std::move(uncached.frames)};
    table->second.add_origin(member, {.entry = stacks_.intern(std::move(stack), frame.size()),
                                      .only_set = uncached.only_set});
  }
  close_if_complete(table, matches);
}

void Matcher::receive_join(size_t member, std::vector<Match>& matches) {
  joined_.resize(ranks_.size());
  joined_[member] = true;
  postponed_ = true;
  last_joined_ = ranks_[member];
  for (auto table = tables_.begin(); table != tables_.end();) {
    table = close_if_complete(table, matches);
  }
  if (std::find(joined_.begin(), joined_.end(), false) != joined_.end()) {
    news_ |= pending_ != 0;  // cached operations may have waited for this member alone
    return;
  }
  require_valid(join_ != nullptr);
  joined_.clear();
  matches.emplace_back().request = std::exchange(join_, nullptr);
  --pending_;
}

Matcher::RequestTables::iterator Matcher::close_if_complete(RequestTables::iterator entry,
                                                            std::vector<Match>& matches) {
  auto& [key, table] = *entry;
  if (!table.complete(joined_)) return std::next(entry);
  const std::optional<std::string>& name = std::get<0>(key);
  if (!name) {
    was_out_of_step_ = table.out_of_step(was_out_of_step_);
    ++unnamed_matched_;
  }
  Match& match = matches.emplace_back();
  match.failure = table.find_error(!name && was_out_of_step_);
  match.absent = table.absent();
  const bool gathers = table.signature().has_row_counts();
  if (gathers) match.row_counts = std::make_shared<const RowCounts>(table.take_row_counts());
  SignatureCache::Stacks stacks{.all = table.close_origins(), .own = {}};
  if (!match.absent.empty() && match.absent[self_]) {
    match.signature_if_joined = table.signature();
  } else {
    match.request = take_sent(name);
    stacks.own = match.request->stack_digest();
    --pending_;
  }
  if (!match.failure && (!gathers || match.absent.empty())) {
    cache_.insert(name, {.signature = table.signature(), .row_counts = match.row_counts}, stacks);
  }
  return tables_.erase(entry);
}

Request* Matcher::take_sent(const std::optional<std::string>& name) {
  require_valid(name ? sent_.contains(*name) : sent_unnamed_ != 0);
  if (name) return sent_.extract(*name).mapped();
  Request* const request = unnamed_.front();
  unnamed_.pop_front();
  --sent_unnamed_;
  return request;
}

std::vector<Request*> Matcher::take_pending() {
  std::vector<Request*> requests = std::exchange(waiting_, {});
  for (const auto& [name, request] : std::exchange(sent_, {})) requests.push_back(request);
  for (Request* const request : std::exchange(unnamed_, {})) requests.push_back(request);
  requests.push_back(std::exchange(join_, nullptr));
  std::erase(requests, nullptr);
  pending_ = 0;
  return requests;
}

}  // namespace hvd
