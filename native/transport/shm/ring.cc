#include "transport/shm/ring.h"

#include <algorithm>
#include <utility>

namespace hvd {

ShmRing::ShmRing(std::byte* base, ShmPeers peers, size_t capacity)
    : written_(reinterpret_cast<Counter*>(base)),
      passed_(written_ + 1),
      data_(base + footprint(peers.doorbells.size(), 0)),
      peers_(std::move(peers)),
      capacity_(capacity) {}

Pollable& ShmRing::ask(size_t bytes, bool writes) {
  piece_bytes_ = std::min(bytes, capacity_ - (position_ % capacity_));
  writes_ = writes;
  return *this;
}

bool ShmRing::arrived() {
  const uint64_t end = position_ + piece_bytes_;
  if (!writes_) {
    if (known_written_ < end) known_written_ = written_->bytes.load();
    return known_written_ >= end;
  }
  if (known_passed_ + capacity_ < end) {
    known_passed_ = position_;
    for (size_t member = 0; member < peers_.doorbells.size(); ++member) {
      known_passed_ = std::min(known_passed_, passed_[member].bytes.load());
    }
  }
  return known_passed_ + capacity_ >= end;
}

// Any member may be waiting: a reader for the data, or this or a later writer for the room.
void ShmRing::pass(bool last) {
  position_ = round_up(position_ + piece_bytes_, last ? capacity_ : 64);
  // A later writer will have read this piece, so it cannot sleep through the first store.
  if (writes_) passed_[peers_.self].bytes.store(position_, std::memory_order_release);
  (writes_ ? *written_ : passed_[peers_.self]).bytes.store(position_);
  for (size_t member = 0; member < peers_.doorbells.size(); ++member) {
    if (member != peers_.self) peers_.doorbells[member]->ring();
  }
}

}  // namespace hvd
