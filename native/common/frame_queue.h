#pragma once

#include <algorithm>
#include <optional>

#include "common/bytes.h"

namespace hvd {

// A byte stream of length-prefixed frames, which may enter and leave in pieces of any size.
// A view that it returns is valid until the next push.
class FrameQueue {
 public:
  static constexpr size_t kMaxFrameBytes = size_t{64} << 20;

  template <typename... Fields>
  void push_frame(const Fields&... fields) {
    compact();
    const size_t start = bytes_.size();
    Writer writer(bytes_);
    writer.put(uint32_t{0});
    (writer.put(fields), ...);
    const auto length = static_cast<uint32_t>(bytes_.size() - start - sizeof(uint32_t));
    std::memcpy(bytes_.data() + start, &length, sizeof length);
  }

  void push_bytes(ByteView piece) {
    compact();
    Writer(bytes_).append(piece.data(), piece.size());
  }

  std::optional<ByteView> pop_frame() {
    Reader reader(unread());
    if (reader.rest().size() < sizeof(uint32_t)) return std::nullopt;
    const size_t length = reader.get<uint32_t>();
    if (length > kMaxFrameBytes) throw std::runtime_error("a control message exceeds 64 MiB");
    if (reader.rest().size() < length) return std::nullopt;
    read_ += sizeof(uint32_t) + length;
    return reader.take(length);
  }

  ByteView pop_bytes(size_t at_most) {
    const ByteView piece = unread().first(std::min(at_most, unread().size()));
    read_ += piece.size();
    return piece;
  }

  ByteView unread() const { return ByteView(bytes_).subspan(read_); }
  bool empty() const { return read_ == bytes_.size(); }

 private:
  void compact() {
    if (read_ * 2 < bytes_.size()) return;
    bytes_.erase(bytes_.begin(), bytes_.begin() + static_cast<ptrdiff_t>(read_));
    read_ = 0;
  }

  Bytes bytes_;
  size_t read_ = 0;
};

}  // namespace hvd
