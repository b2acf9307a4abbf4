#include "transport/mpi/streams.h"

#include <algorithm>
#include <tuple>

namespace hvd {
namespace {

constexpr size_t kLengthBytes = sizeof(uint32_t);
constexpr size_t kMostInPiece = (size_t{64} << 10) - kLengthBytes;
constexpr size_t kMostInOutbox = size_t{256} << 10;

}  // namespace

MpiStreams::~MpiStreams() {
  for (auto& [member, outbox] : outboxes_) {
    for (Piece& piece : outbox.pieces) std::ignore = piece.memory.release();
  }
  for (auto& [member, piece] : inboxes_) {
    piece.request.cancel();
    if (!piece.request.idle()) std::ignore = piece.memory.release();
  }
}

size_t MpiStreams::write(size_t member, ByteView head, ByteView data) {
  if (flush(member) >= kMostInOutbox) return 0;
  head = head.first(std::min(head.size(), kMostInPiece));
  data = data.first(std::min(data.size(), kMostInPiece - head.size()));
  const auto length = static_cast<uint32_t>(head.size() + data.size());
  Outbox& outbox = outboxes_[member];
  Piece& piece = outbox.pieces.emplace_back(mpi_);
  piece.memory = std::make_unique_for_overwrite<std::byte[]>(kLengthBytes + length);
  std::byte* const bytes = piece.memory.get() + kLengthBytes;
  copy_bytes(piece.memory.get(), &length, kLengthBytes);
  copy_bytes(bytes, head.data(), head.size());
  copy_bytes(bytes + head.size(), data.data(), data.size());
  piece.unread = {bytes, length};
  outbox.bytes += length;
  piece.request.start("MPI_Isend", mpi_.isend, piece.memory.get(),
                      static_cast<int>(kLengthBytes + length), mpi_.constants.byte, ranks_[member],
                      tag_, comm_);
  return length;
}

size_t MpiStreams::flush(size_t member) {
  Outbox& outbox = outboxes_[member];
  while (!outbox.pieces.empty() && outbox.pieces.front().request.arrived()) {
    outbox.bytes -= outbox.pieces.front().unread.size();
    outbox.pieces.pop_front();
  }
  return outbox.bytes;
}

// A receive is posted only for what has come, so that none is open while the stream is idle.
size_t MpiStreams::read(size_t member, std::span<std::byte> into) {
  Piece& piece = inboxes_.try_emplace(member, mpi_).first->second;
  if (piece.unread.empty()) {
    if (piece.request.idle()) {
      if (!mpi_.has_message(ranks_[member], tag_, comm_)) return 0;
      constexpr size_t kBytes = kLengthBytes + kMostInPiece;
      if (!piece.memory) piece.memory = std::make_unique_for_overwrite<std::byte[]>(kBytes);
      piece.request.start("MPI_Irecv", mpi_.irecv, piece.memory.get(), static_cast<int>(kBytes),
                          mpi_.constants.byte, ranks_[member], tag_, comm_);
    }
    if (!piece.request.arrived()) return 0;
    Reader reader({piece.memory.get(), kLengthBytes + kMostInPiece});
    piece.unread = reader.take(reader.get<uint32_t>());
  }
  const size_t bytes = std::min(into.size(), piece.unread.size());
  copy_bytes(into.data(), piece.unread.data(), bytes);
  piece.unread = piece.unread.subspan(bytes);
  return bytes;
}

}  // namespace hvd
