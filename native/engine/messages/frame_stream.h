#pragma once

#include <algorithm>

#include "kernels/dtype.h"
#include "transport/streams.h"

namespace hvd {

// A frame is this header, then its details, then its data.
struct FrameHeader {
  enum class Type : uint8_t {
    kStart,   // of a message. The details are its shape, and its call site if that has changed.
    kData,    // more of a message that was accepted
    kReply,   // a receive has taken the message. The details are why it refuses it, if it does.
    kProbe,   // the sender is leaving, and has started all its messages
    kAnswer,  // to a probe, after all that had been submitted by then
    kCredit,  // `id` is the weight of the messages that were taken since the last of these
  };

  Type type = Type::kStart;
  DType dtype = DType::kBool;
  uint16_t wants_reply = 0;
  uint32_t detail_bytes = 0;
  uint64_t id = 0;  // of the message, among those from its sender to its receiver
  int64_t tag = 0;
  uint64_t data_bytes = 0;
};

// Frames to and from one member. Each way, one at a time is on its way.
class FrameStream {
 public:
  FrameStream(ByteStreams& streams, size_t member) : streams_(streams), member_(member) {}

  bool is_writing() const { return head_written_ != head_.size() || !data_.empty(); }
  // `data` must stay valid while it `is_writing`.
  template <typename... Details>
  void begin(FrameHeader header, ByteView data, const Details&... details) {
    head_.resize(sizeof header);
    (Writer(head_).put(details), ...);
    // Long copies are faster between whole cache lines.
    if (data.size() >= 1024) head_.resize(round_up(written_ + head_.size(), 64) - written_);
    header.detail_bytes = static_cast<uint32_t>(head_.size() - sizeof header);
    header.data_bytes = data.size();
    copy_bytes(head_.data(), &header, sizeof header);
    head_written_ = 0;
    data_ = data;
  }
  // These two return how many bytes have moved.
  size_t write() {
    const ByteView head = ByteView(head_).subspan(head_written_);
    const size_t taken = streams_.write(member_, head, data_);
    const size_t of_head = std::min(taken, head.size());
    head_written_ += of_head;
    data_ = data_.subspan(taken - of_head);
    written_ += taken;
    unflushed_ += taken;
    return taken;
  }
  size_t read(std::span<std::byte> into) {
    const size_t got = into.empty() ? 0 : streams_.read(member_, into);
    read_ += got;
    return got;
  }
  void flush() {
    if (unflushed_ != 0) unflushed_ = streams_.flush(member_);
  }

  // Returns true once the next header and its details are there. The caller then reads the data.
  bool read_head() {
    if (head_read_ < sizeof header_) {
      head_read_ += read(std::as_writable_bytes(std::span(&header_, 1)).subspan(head_read_));
      if (head_read_ < sizeof header_) return false;
      require_valid(header_.detail_bytes <= size_t{1} << 20);
      details_.resize(header_.detail_bytes);
    }
    head_read_ += read(std::span(details_).subspan(head_read_ - sizeof header_));
    if (head_read_ < sizeof header_ + details_.size()) return false;
    head_read_ = 0;
    return true;
  }
  const FrameHeader& header() const { return header_; }
  Reader details() const { return Reader(details_); }

  uint64_t bytes_read() const { return read_; }
  // What the member can read without this one's help, as of the last `flush`.
  uint64_t bytes_flushed() const { return written_ - unflushed_; }
  bool is_flushed() const { return unflushed_ == 0; }
  bool is_in_transit() const { return written_ != 0 && streams_.is_in_transit(member_); }
  bool has_ended() const { return streams_.has_ended(member_); }

 private:
  ByteStreams& streams_;
  const size_t member_;

  Bytes head_;
  size_t head_written_ = 0;
  ByteView data_;  // the rest
  uint64_t written_ = 0;
  size_t unflushed_ = 0;

  FrameHeader header_;
  Bytes details_;
  size_t head_read_ = 0;
  uint64_t read_ = 0;
};

}  // namespace hvd
