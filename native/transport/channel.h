#pragma once

#include <poll.h>

#include <functional>
#include <vector>

#include "common/bytes.h"

// The two channels that join the members of one process set. Both move in lockstep: every member
// sends its part of step t, then reads the others' parts once all have arrived. Neither blocks.

namespace hvd {

class Pollable {
 public:
  Pollable() = default;
  Pollable(const Pollable&) = delete;
  Pollable& operator=(const Pollable&) = delete;
  virtual ~Pollable() = default;

  virtual bool arrived() = 0;
  // Whether the latest poll got any further, although it has not arrived.
  virtual bool moved_lately() const { return false; }
  // Adds the sockets on which a waiter had better sleep than poll again. Nothing here sleeps
  // itself, because the caller holds the engine's lock.
  virtual void watch(std::vector<pollfd>& /*sockets*/) const {}
};

// Carries the matching rounds: one message from each member to all.
class ControlChannel : public Pollable {
 public:
  static constexpr size_t kHeadBytes = 8192;

  // Merges a message into another. The order does not matter.
  using Merge = std::function<void(Bytes& into, ByteView other)>;
  // If it returns true, every `message` is that of all members together.
  virtual bool merge_with(const Merge& /*merge*/) { return false; }

  // The most bytes that may go with the head.
  virtual size_t payload_limit() const = 0;
  // Whether a peer has begun the round that this member has not.
  virtual bool peer_posted() = 0;
  // A payload of a cache line or more may be written here before the post, which saves a copy.
  virtual std::byte* payload_buffer() { return nullptr; }
  // The payload must stay as it is until the next post.
  virtual void post(ByteView head, ByteView payload) = 0;
  // These two are valid from arrival until the next post.
  virtual ByteView message(size_t member) const = 0;
  virtual ByteView payload(size_t /*member*/) const { return {}; }
};

// The bytes in use during one step, by member. An empty list means none, on all members alike.
struct StepSizes {
  std::vector<size_t> sent;      // in to(member)
  std::vector<size_t> received;  // in from(member)
  std::vector<size_t> shared;    // in the member's to_all()
};

// Carries tensor data through bounded buffers. A member has one buffer for each peer and one that
// all peers read. What arrived in a step stays readable until the next exchange, while the outgoing
// buffers are filled.
class DataChannel : public Pollable {
 public:
  struct Layout {
    size_t members;
    size_t self;
    size_t peer_bytes;    // a multiple of 64
    size_t shared_bytes;  // at least peer_bytes
  };

  explicit DataChannel(const Layout& layout) : layout_(layout) {}
  const Layout& layout() const { return layout_; }

  virtual std::byte* to(size_t member) = 0;
  virtual std::byte* to_all() = 0;
  virtual Pollable& exchange(const StepSizes& sizes) = 0;
  virtual bool needs_sizes() const { return true; }
  virtual const std::byte* from(size_t member) const = 0;
  virtual const std::byte* shared_by(size_t member) const = 0;

  // How much of `total` bytes for one peer to send in a step. Where steps are cheap, smaller pieces
  // let a member read one while it writes the next. All members must ask alike.
  virtual size_t piece_for(size_t /*total*/, bool /*reduces*/) const { return layout_.peer_bytes; }
  // Whether a result of this size on every member would not stay in the cache.
  virtual bool exceeds_cache(size_t /*bytes*/) const { return false; }

  // An answer to what came `from` a member, which that member reads after the next exchange and
  // before it fills `to` again. All get the same answer, and StepSizes counts it as shared.
  virtual std::byte* reply_to(size_t /*member*/) { return to_all(); }
  virtual const std::byte* reply_from(size_t member) { return shared_by(member); }
  // All members may call this after a step that has arrived and will get no replies.
  virtual void expect_no_replies() {}

 private:
  Layout layout_;
};

// Splits a budget into one buffer for each member.
constexpr size_t buffer_bytes_for(size_t budget, size_t members) {
  constexpr size_t kSmallest = 4096;
  const size_t share = budget / members / kSmallest * kSmallest;
  return share < kSmallest ? kSmallest : share;
}

}  // namespace hvd
