// A round's message for a mailbox that merges: a summary, and then, for each member that has any
// announcements, its number, their length and their bytes. Without announcements its size does not
// depend on how many members it speaks for.

#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "common/bytes.h"

namespace hvd {

// What a member has pending among the cached signatures. Its size is bounded whatever the number of
// ranks, and `merge` is associative and commutative, so summaries can be combined in any tree.
struct Summary {
  using Slot = uint16_t;
  static constexpr size_t kMaxSlots = 16384;
  static constexpr size_t kWindow = 256;

  // A bit for each slot with a pending named operation. Missing words are zero.
  std::vector<uint64_t> named;
  // The slots of the oldest unnamed operations, up to kWindow of them.
  std::vector<Slot> unnamed;
  // Every member has an unnamed operation just past `unnamed`, and they are not all alike.
  bool diverged = false;
  // The member has joined and agrees to anything: the identity of `merge`.
  bool joined = false;
  // The member has one operation pending, and its data follows the summary.
  bool carries_payload = false;
  // The member has a large tensor pending that its peers cannot read where it lies.
  bool needs_staging = false;
  // The member has a summons pending and none of the program's operations, so none can match.
  bool summons = false;

  // Leaves what both have pending.
  void merge(const Summary& other);

  void write(Writer& writer) const;
  void read(Reader& reader);

  bool operator==(const Summary&) const = default;
};

void write_merged(const Summary& summary, size_t member, ByteView announcements, Bytes& out);
void merge_messages(Bytes& into, ByteView other);
// `announcements` is by member, and points into the message.
void read_merged(ByteView message, Summary& summary, std::span<ByteView> announcements);

}  // namespace hvd
