#pragma once

#include <span>

#include "engine/negotiation/cache_bits.h"

// A round's message for a mailbox that merges: a summary, and then, for each member that has any
// announcements, its number, their length and their bytes. Without announcements its size does not
// depend on how many members it speaks for.

namespace hvd {

void write_merged(const Summary& summary, size_t member, ByteView announcements, Bytes& out);
void merge_messages(Bytes& into, ByteView other);
// `announcements` is by member, and points into the message.
void read_merged(ByteView message, Summary& summary, std::span<ByteView> announcements);

}  // namespace hvd
