#pragma once

#include "common/bytes.h"

namespace hvd {

// Carries point-to-point messages: an ordered stream of bytes each way between any two members of
// a process set. It keeps no pointer to the caller's memory, and nothing here blocks.
class ByteStreams {
 public:
  ByteStreams() = default;
  ByteStreams(const ByteStreams&) = delete;
  ByteStreams& operator=(const ByteStreams&) = delete;
  virtual ~ByteStreams() = default;

  // Takes a beginning of `head` followed by `data`, and returns its length.
  virtual size_t write(size_t member, ByteView head, ByteView data) = 0;
  // Returns how much of what was written cannot yet be read without this member's help.
  virtual size_t flush(size_t /*member*/) { return 0; }
  virtual size_t read(size_t member, std::span<std::byte> into) = 0;
  // Whether some of what was flushed could be lost if this member closed its end now.
  virtual bool is_in_transit(size_t /*member*/) const { return false; }
  // Whether a read has found that nothing more can come.
  virtual bool has_ended(size_t /*member*/) const { return false; }
};

}  // namespace hvd
