#include "engine/negotiation/matcher.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "engine/operations/describe.h"

namespace hvd {
namespace {

constexpr size_t kWordBits = 64;

uint64_t bit_of(size_t slot) { return uint64_t{1} << (slot % kWordBits); }

struct Announcement {
  uint8_t named = 0;
  std::string name;
  uint64_t sequence = 0;
  Claim claim;
  std::vector<int64_t> extents;
  bool only_set = true;
  uint64_t stack_digest = 0;
  std::vector<CallFrame> frames;  // unless the members know them

  static void fields(auto& self, auto visit) {
    visit(self.named, self.name, self.sequence, self.claim, self.extents, self.only_set,
          self.stack_digest, self.frames);
  }
};

bool makes_sense(const Announcement& announcement, size_t members) {
  const Signature& signature = announcement.claim.signature;
  const auto is_count = [](int64_t length) { return length >= 0; };
  const auto is_tensor = [&](const TensorType& type) {
    const ptrdiff_t rows = signature.has_extents() ? 1 : 0;
    const bool needs_rows = rows != 0 || signature.kind == Kind::kReducescatter;
    return static_cast<size_t>(type.dtype) < kDTypes.size() &&
           !(needs_rows && type.shape.empty()) &&
           std::all_of(type.shape.begin() + rows, type.shape.end(), is_count);
  };
  size_t extents = signature.kind == Kind::kAllgather ? signature.tensors.size() : 0;
  if (signature.kind == Kind::kAlltoall) extents = members;
  return signature.kind <= Kind::kJoin && signature.op <= ReduceOp::kProduct &&
         announcement.extents.size() == extents &&
         std::ranges::all_of(announcement.extents, is_count) &&
         std::ranges::all_of(signature.tensors, is_tensor);
}

}  // namespace

Matcher::Matcher(std::vector<int> ranks, size_t self, size_t cache_capacity)
    : ranks_(std::move(ranks)),
      self_(self),
      cache_(cache_capacity,
             [this](Slot slot) {
               announce_waiting(slot);
               postponed_ = true;
             }),
      inboxes_(ranks_.size()) {}

void Matcher::add(Request& request) {
  ++pending_;
  news_ = true;
  if (request.signature.kind == Kind::kJoin) {
    // From the join on, this member's summary says nothing, so its real requests go ahead of it.
    for (size_t slot = 0; slot < waiting_.size(); ++slot) announce_waiting(static_cast<Slot>(slot));
    announce_unnamed(unnamed_.size());
    join_ = &request;
    announce(request);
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
    announce(request);
  }
}

void Matcher::announce(Request& request) {
  if (request.name) announced_.emplace(*request.name, &request);
  const bool is_new = request.stack && !stacks_.contains(request.stack->digest);
  outbox_.push_frame(
      Announcement{.named = static_cast<uint8_t>(request.name.has_value()),
                   .name = request.name.value_or(""),
                   .sequence = request.sequence,
                   .claim = {.signature = request.signature,
                             .site = text_of(request.site),
                             .rejected = request.rejected,
                             .rejected_site = request.rejected_site ? *request.rejected_site : ""},
                   .extents = request.extents,
                   .only_set = request.only_set,
                   .stack_digest = request.stack_digest(),
                   .frames = is_new ? request.stack->frames : std::vector<CallFrame>()});
}

// Always the oldest, so that their ballots close in order and none slips past one that fails.
void Matcher::announce_unnamed(size_t count) {
  for (; announced_unnamed_ < count; ++announced_unnamed_) announce(*unnamed_[announced_unnamed_]);
}

void Matcher::announce_waiting(Slot slot) {
  if (Request* const request = take_waiting(slot)) announce(*request);
}

Request* Matcher::take_waiting(Slot slot) {
  if (slot >= waiting_.size()) return nullptr;
  waiting_bits_[slot / kWordBits] &= ~bit_of(slot);
  return std::exchange(waiting_[slot], nullptr);
}

void Matcher::summarize(Summary& summary) {
  news_ = false;
  summary.joined = !joined_.empty() && joined_[self_];
  summary.diverged = false;
  summary.named = waiting_bits_;
  while (!summary.named.empty() && summary.named.back() == 0) summary.named.pop_back();

  summary.unnamed.clear();
  const size_t window = std::min(unnamed_.size(), Summary::kWindow);
  for (size_t index = announced_unnamed_; index < window; ++index) {
    const Request& request = *unnamed_[index];
    const std::optional<Slot> slot = cache_.find(request);
    if (!slot || request.rejected != 0 || suspicious_ ||
        ballots_.contains({std::nullopt, request.sequence})) {
      announce_unnamed(index + 1);
    } else {
      summary.unnamed.push_back(*slot);
    }
  }
  if (announced_unnamed_ != 0) summary.unnamed.clear();
}

bool Matcher::apply(const Summary& merged, std::span<const ByteView> announcements,
                    std::vector<Match>& matches) {
  const size_t earlier = matches.size();
  postponed_ = false;
  match_cached(merged, matches);
  bool changed = merged.diverged;
  for (size_t member = 0; member < ranks_.size(); ++member) {
    if (announcements[member].empty()) continue;
    changed = true;
    inboxes_[member].push_bytes(announcements[member]);
    while (const std::optional<ByteView> frame = inboxes_[member].pop_frame()) {
      receive(member, *frame, matches);
    }
  }
  changed |= matches.size() != earlier;
  // The window has moved, or may now hold an operation that a peer has announced.
  news_ |= changed && !unnamed_.empty();
  return changed;
}

void Matcher::match_cached(const Summary& merged, std::vector<Match>& matches) {
  const bool excused = !joined_.empty() && joined_[self_];
  for (size_t word = 0; word < merged.named.size(); ++word) {
    for (uint64_t bits = merged.named[word]; bits != 0; bits &= bits - 1) {
      const auto slot =
          static_cast<Slot>((word * kWordBits) + static_cast<size_t>(std::countr_zero(bits)));
      Request* const request = take_waiting(slot);
      require_sound(excused || request != nullptr);
      emit_cached(slot, request, matches);
    }
  }
  require_sound(excused || merged.unnamed.size() + (merged.diverged ? 1 : 0) <= unnamed_.size());
  for (const Slot slot : merged.unnamed) {
    emit_cached(slot, excused ? nullptr : unnamed_.front(), matches);
    if (!excused) unnamed_.pop_front();
    ++unnamed_matched_;
  }
  if (merged.diverged && !excused) announce_unnamed(1);
}

void Matcher::emit_cached(Slot slot, Request* request, std::vector<Match>& matches) {
  const Signature& signature = cache_.use(slot);
  Match& match = matches.emplace_back();
  match.request = request;
  if (request != nullptr) {
    --pending_;
  } else {
    match.signature_if_joined = signature;
  }
  if (joined_.empty()) return;
  match.absent = joined_;
  match.failure = join_objection(signature, joined_, ranks_);
}

void Matcher::receive(size_t member, ByteView frame, std::vector<Match>& matches) {
  auto announcement = Reader(frame).get<Announcement>();
  require_sound(makes_sense(announcement, ranks_.size()));
  if (announcement.claim.signature.kind == Kind::kJoin) {
    receive_join(member, matches);
    return;
  }
  Key key{std::nullopt, announcement.sequence};
  if (announcement.named != 0) {
    cache_.forget(announcement.name);
    key = {std::move(announcement.name), 0};
  }
  const auto ballot = ballots_.try_emplace(std::move(key), ranks_).first;
  ballot->second.add(member, std::move(announcement.claim), std::move(announcement.extents));
  if (announcement.named == 0) {
    CallStack stack{.digest = announcement.stack_digest, .frames = std::move(announcement.frames)};
    ballot->second.add_origin(member, {.entry = stacks_.intern(std::move(stack), frame.size()),
                                       .only_set = announcement.only_set});
  }
  close_if_complete(ballot, matches);
}

void Matcher::receive_join(size_t member, std::vector<Match>& matches) {
  joined_.resize(ranks_.size());
  joined_[member] = true;
  postponed_ = true;
  last_joined_ = ranks_[member];
  for (auto ballot = ballots_.begin(); ballot != ballots_.end();) {
    ballot = close_if_complete(ballot, matches);
  }
  if (std::find(joined_.begin(), joined_.end(), false) != joined_.end()) {
    news_ |= pending_ != 0;  // cached operations may have waited for this member alone
    return;
  }
  require_sound(join_ != nullptr);
  joined_.clear();
  matches.emplace_back().request = std::exchange(join_, nullptr);
  --pending_;
}

Matcher::Ballots::iterator Matcher::close_if_complete(Ballots::iterator entry,
                                                      std::vector<Match>& matches) {
  auto& [key, ballot] = *entry;
  if (!ballot.complete(joined_)) return std::next(entry);
  const std::optional<std::string>& name = std::get<0>(key);
  if (!name) {
    suspicious_ = ballot.out_of_step(suspicious_);
    ++unnamed_matched_;
  }
  Match& match = matches.emplace_back();
  match.failure = ballot.objection(!name && suspicious_);
  match.absent = ballot.absent();
  match.extents = ballot.take_extents();
  SignatureCache::Stacks stacks{.all = ballot.close_origins(), .own = {}};
  if (!match.absent.empty() && match.absent[self_]) {
    match.signature_if_joined = ballot.signature();
  } else {
    match.request = take_announced(name);
    stacks.own = match.request->stack_digest();
    --pending_;
  }
  if (!match.failure && !ballot.signature().has_extents()) {
    cache_.insert(name, ballot.signature(), stacks);
  }
  return ballots_.erase(entry);
}

Request* Matcher::take_announced(const std::optional<std::string>& name) {
  require_sound(name ? announced_.contains(*name) : announced_unnamed_ != 0);
  if (name) return announced_.extract(*name).mapped();
  Request* const request = unnamed_.front();
  unnamed_.pop_front();
  --announced_unnamed_;
  return request;
}

std::vector<Request*> Matcher::take_pending() {
  std::vector<Request*> requests = std::exchange(waiting_, {});
  for (const auto& [name, request] : std::exchange(announced_, {})) requests.push_back(request);
  for (Request* const request : std::exchange(unnamed_, {})) requests.push_back(request);
  requests.push_back(std::exchange(join_, nullptr));
  std::erase(requests, nullptr);
  pending_ = 0;
  return requests;
}

}  // namespace hvd
