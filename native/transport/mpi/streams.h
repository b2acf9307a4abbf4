#pragma once

#include <list>
#include <map>
#include <memory>

#include "transport/mpi/library.h"
#include "transport/streams.h"

namespace hvd {

// Pieces of a known maximum size, in buffers of its own. As for MpiControlTransport, the tag is
// never used again, and the buffer of a call that may still complete is never freed.
class MpiStreams final : public ByteStreams {
 public:
  // `ranks` are the members', in `comm`.
  MpiStreams(const MpiLibrary& mpi, MpiHandle comm, int tag, std::vector<int> ranks)
      : mpi_(mpi), comm_(comm), tag_(tag), ranks_(std::move(ranks)) {}
  ~MpiStreams() override;

  size_t write(size_t member, ByteView head, ByteView data) override;
  size_t flush(size_t member) override;
  size_t read(size_t member, std::span<std::byte> into) override;

 private:
  // A 32-bit length, and after it that many bytes.
  struct Piece {
    explicit Piece(const MpiLibrary& mpi) : request(mpi) {}
    MpiRequests request;
    std::unique_ptr<std::byte[]> memory;
    ByteView unread;
  };
  struct Outbox {
    std::list<Piece> pieces;  // oldest first
    size_t bytes = 0;
  };

  const MpiLibrary mpi_;
  const MpiHandle comm_;
  const int tag_;
  const std::vector<int> ranks_;
  std::map<size_t, Outbox> outboxes_;
  std::map<size_t, Piece> inboxes_;
};

}  // namespace hvd
