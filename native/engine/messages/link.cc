#include "engine/messages/link.h"

#include <utility>

#include "engine/operations/describe.h"

namespace hvd {
namespace {

using Frame = FrameHeader::Type;

// A reply waits for the frame before it, and the engine looks up after so many bytes.
constexpr size_t kTurnBytes = size_t{1} << 20;

// About the memory that an untaken message needs.
size_t weight_of(size_t eager_bytes) { return eager_bytes + 256; }

std::string describe_refusal(int sender, const Link::Incoming& message, int receiver,
                             const Operation& receive) {
  const Signature send{
      .kind = Kind::kSend, .root = receiver, .tensors = {message.type}, .strict_site = {}};
  const bool same_dtype = message.type.dtype == receive.signature.tensors.front().dtype;
  return std::string("ranks disagree on the ") + (same_dtype ? "shape" : "dtype") +
         " of the message with tag " + std::to_string(message.tag) + "\n  rank " +
         std::to_string(sender) + ": " + describe(send) + ", at " + text_of(message.site) +
         "\n  rank " + std::to_string(receiver) + ": " + describe(receive.signature) + ", at " +
         text_of(receive.site);
}

std::shared_ptr<const Failure> mismatch_of(int one, int other, std::string message) {
  return std::make_shared<const Failure>(
      Failure{.kind = FailureKind::kMismatch,
              .message = std::move(message),
              .ranks = one == other ? std::vector{one} : std::vector{one, other}});
}

}  // namespace

void Link::send(Operation& operation) {
  sends_.emplace_hint(sends_.end(), sends_submitted_, Outgoing{&operation});
  ++sends_submitted_;
}

bool Link::advance() {
  if (exhausted_) return false;
  const bool wrote = !exit_ && write();
  const bool has_read = read();
  if (exit_) {
    exhausted_ =
        exit_->flushed ? stream_.bytes_read() >= *exit_->flushed || stream_.has_ended() : !has_read;
  } else if (!replies_.empty() || !accepted_.empty()) {
    write();
  }
  return wrote || has_read || exhausted_;
}

// Both ends give a message the same number, with which the timeline pairs them.
void Link::note_match(Operation& operation, int sender, int receiver, uint64_t id) {
  const uint64_t pair =
      (static_cast<uint64_t>(sender + 1) << 16U) + static_cast<uint64_t>(receiver);
  shared_.registry.matched(operation, (pair << 32U) + id);
}

bool Link::write() {
  size_t moved = 0;
  while (moved < kTurnBytes && (stream_.is_writing() || begin_frame())) {
    const size_t taken = stream_.write();
    is_blocked_ = taken == 0;
    if (is_blocked_) break;
    moved += taken;
    if (stream_.is_writing()) continue;
    if (writing_.type == Frame::kReply) {
      Incoming& message = incoming_.at(writing_.id);
      message.owes_reply = false;
      settle(message);
    } else if (writing_.type <= Frame::kData) {
      settle_send(writing_.id);
    }
  }
  const uint64_t flushed = stream_.bytes_flushed();
  stream_.flush();
  return moved != 0 || stream_.bytes_flushed() != flushed;
}

void Link::begin_data(FrameHeader header, Outgoing& message, size_t most, const auto&... details) {
  const ByteView whole(message.operation->buffers.front().in, message.operation->input_bytes(0));
  const ByteView data =
      whole.subspan(message.framed, std::min(most, whole.size() - message.framed));
  stream_.begin(writing_ = header, data, details...);
  message.framed += data.size();
}

// Returns false if there is nothing to say.
bool Link::begin_frame() {
  if (!replies_.empty()) {
    const Incoming& message = incoming_.at(replies_.front());
    replies_.pop_front();
    stream_.begin(writing_ = {.type = Frame::kReply, .id = message.id}, {},
                  message.refusal ? message.refusal->message : std::string());
  } else if (!accepted_.empty()) {
    Outgoing& message = sends_.at(accepted_.front());
    begin_data({.type = Frame::kData, .id = accepted_.front()}, message, kTurnBytes);
    if (message.framed == message.operation->input_bytes(0)) accepted_.pop_front();
  } else if (sends_started_ != sends_submitted_) {
    const uint64_t id = sends_started_++;
    Outgoing& message = sends_.at(id);
    Operation& operation = *message.operation;
    const TensorType& type = operation.signature.tensors.front();
    const bool is_ahead = uncredited_ >= kMostUntaken;
    message.awaits_reply = operation.synchronous || type.bytes() > kEagerBytes || is_ahead;
    if (message.awaits_reply) ++replies_awaited_;
    const bool is_new_site = std::exchange(sent_site_, operation.site) != operation.site;
    begin_data({.type = Frame::kStart,
                .dtype = type.dtype,
                .wants_reply = message.awaits_reply,
                .id = id,
                .tag = operation.tag},
               message, is_ahead ? 0 : kEagerBytes, type.shape,
               is_new_site ? text_of(operation.site) : std::string());
    uncredited_ += weight_of(message.framed);
  } else if (credit_owed_ >= kMostUntaken / 8) {
    stream_.begin(writing_ = {.type = Frame::kCredit, .id = std::exchange(credit_owed_, 0)}, {});
  } else if (std::exchange(owes_probe_, false)) {
    stream_.begin(writing_ = {.type = Frame::kProbe}, {});
  } else if (std::exchange(owes_answer_, false)) {
    stream_.begin(writing_ = {.type = Frame::kAnswer}, {});
  }
  return stream_.is_writing();
}

void Link::settle_send(uint64_t id) {
  const bool is_in_use = stream_.is_writing() && writing_.type <= Frame::kData && writing_.id == id;
  const auto found = sends_.find(id);
  const auto& [operation, framed, awaits_reply, refusal] = found->second;
  if (is_in_use || awaits_reply || (!refusal && framed != operation->input_bytes(0))) return;
  if (operation->state.load(std::memory_order_relaxed) == Operation::State::kPending) {
    note_match(*operation, shared_.own_rank, rank_, id);
  }
  const Outgoing ended = std::move(sends_.extract(found).mapped());
  shared_.registry.finish(*ended.operation, ended.refusal);
}

// A blocked writer reads too, or two members that only send would fill each other's streams.
bool Link::wants_input() const {
  return receives + shared_.receives_from_any + taken_ + replies_awaited_ != 0 || is_blocked_ ||
         uncredited_ >= kMostUntaken / 2 || awaits_answer_ || answering_ || exit_;
}

bool Link::read() {
  const uint64_t before = stream_.bytes_read();
  while (wants_input() && stream_.bytes_read() - before < kTurnBytes) {
    if (reading_ == nullptr) {
      if (!stream_.read_head()) break;
      on_head(stream_.header());
      // The sender goes on meanwhile.
      if (!replies_.empty() && !exit_ && data_left_ != 0) write();
      continue;
    }
    Incoming& message = *reading_;
    const bool is_direct = message.receive != nullptr && !message.refusal;
    if (!is_direct) message.early.resize(message.expected);
    std::byte* const data = is_direct ? message.receive->buffers.front().out : message.early.data();
    const size_t got = stream_.read({data + message.received, data_left_});
    if (got == 0) break;
    message.received += got;
    data_left_ -= got;
    if (data_left_ != 0) continue;
    reading_ = nullptr;
    settle(message);
  }
  return stream_.bytes_read() != before;
}

void Link::on_head(const FrameHeader& header) {
  require_valid(header.type <= Frame::kData || header.data_bytes == 0);
  switch (header.type) {
    case Frame::kStart:
      return on_start(header);
    case Frame::kData: {
      const auto found = incoming_.find(header.id);
      require_valid(found != incoming_.end() && header.data_bytes != 0 &&
                    header.data_bytes <= found->second.expected - found->second.received);
      reading_ = &found->second;
      data_left_ = header.data_bytes;
      return;
    }
    case Frame::kReply:
      return on_reply(header.id, stream_.details().get<std::string>());
    case Frame::kProbe:
      owes_answer_ = true;
      return;
    case Frame::kAnswer:
      awaits_answer_ = false;
      return;
    case Frame::kCredit:
      require_valid(header.id <= uncredited_);
      uncredited_ -= header.id;
      return;
  }
  require_valid(false);
}

void Link::on_start(const FrameHeader& header) {
  const auto [entry, is_new] = incoming_.try_emplace(header.id);
  Incoming& message = entry->second;
  require_valid(is_new && static_cast<size_t>(header.dtype) < kDTypes.size());
  Reader details = stream_.details();
  message.type.dtype = header.dtype;
  details.read(message.type.shape);
  if (auto site = details.get<std::string>(); !site.empty()) {
    received_site_ = std::make_shared<const std::string>(std::move(site));
  }
  require_valid(header.data_bytes == std::min(message.type.bytes(), kEagerBytes) ||
                (header.data_bytes == 0 && header.wants_reply != 0));
  message.id = header.id;
  message.arrival = shared_.arrivals++;
  message.tag = header.tag;
  message.site = received_site_;
  message.owes_reply = header.wants_reply != 0;
  message.expected = data_left_ = header.data_bytes;
  if (data_left_ != 0) reading_ = &message;
  if (Operation* const receive = shared_.claim_receive(rank_, header.tag)) {
    take(message, *receive);
  } else {
    untaken_.emplace(header.tag, &message);
  }
}

void Link::on_reply(uint64_t id, std::string refusal) {
  const auto found = sends_.find(id);
  require_valid(found != sends_.end() && found->second.awaits_reply);
  Outgoing& message = found->second;
  message.awaits_reply = false;
  --replies_awaited_;
  note_match(*message.operation, shared_.own_rank, rank_, id);
  if (!refusal.empty()) {
    message.refusal = mismatch_of(shared_.own_rank, rank_, std::move(refusal));
  } else if (message.framed != message.operation->input_bytes(0)) {
    accepted_.push_back(id);
  }
  settle_send(id);
}

const Link::Incoming* Link::find_untaken(int64_t tag) const {
  const auto found = untaken_.lower_bound(tag);
  return found != untaken_.end() && found->first == tag ? found->second : nullptr;
}

void Link::take_untaken(Operation& receive) {
  take(*untaken_.extract(untaken_.lower_bound(receive.tag)).mapped(), receive);
}

void Link::take(Incoming& message, Operation& receive) {
  message.receive = &receive;
  ++taken_;
  credit_owed_ += weight_of(message.expected);
  receive.source = rank_;
  note_match(receive, rank_, shared_.own_rank, message.id);
  if (message.type == receive.signature.tensors.front()) {
    message.expected = message.type.bytes();
    copy_bytes(receive.buffers.front().out, message.early.data(), message.received);
  } else {
    message.refusal = mismatch_of(rank_, shared_.own_rank,
                                  describe_refusal(rank_, message, shared_.own_rank, receive));
  }
  if (message.owes_reply) replies_.push_back(message.id);
  settle(message);
}

// A receive ends only after its reply is written, since nothing might drive this link afterwards.
void Link::settle(Incoming& message) {
  if (message.receive == nullptr || message.owes_reply || message.received != message.expected) {
    return;
  }
  --taken_;
  const auto ended = incoming_.extract(message.id);
  shared_.registry.finish(*message.receive, message.refusal);
}

void Link::drain() {
  const bool is_wanted = receives + shared_.receives_from_any != 0;
  const bool is_unsent = stream_.is_writing() || !stream_.is_flushed() || stream_.is_in_transit();
  if (is_wanted || has_operations() || is_unsent) owes_probe_ = awaits_answer_ = true;
}

bool Link::busy() const {
  return !exhausted_ && (awaits_answer_ || taken_ != 0 || stream_.is_writing() ||
                         !accepted_.empty() || !stream_.is_flushed());
}

void Link::fail(const std::shared_ptr<const Failure>& failure) {
  if (std::exchange(has_failed_, true) && !has_operations()) return;
  exhausted_ = true;
  reading_ = nullptr;
  replies_.clear();
  taken_ = 0;
  for (const auto& [id, message] : std::exchange(sends_, {})) {
    shared_.registry.finish(*message.operation, message.refusal ? message.refusal : failure);
  }
  for (auto entry = incoming_.begin(); entry != incoming_.end();) {
    Incoming& message = entry->second;
    const bool is_whole = message.received == message.type.bytes();
    message.owes_reply = false;
    if (message.receive != nullptr) {
      shared_.registry.finish(*message.receive,
                              message.refusal || is_whole ? message.refusal : failure);
    }
    entry = message.receive == nullptr ? std::next(entry) : incoming_.erase(entry);
  }
}

}  // namespace hvd
