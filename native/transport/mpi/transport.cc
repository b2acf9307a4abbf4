#include "transport/mpi/transport.h"

#include <tuple>

namespace hvd {
namespace {

// A piece is a 32-bit length and that many bytes.
constexpr size_t kPieceBytes = 16384;

}  // namespace

MpiDataTransport::~MpiDataTransport() {
  // After an unfinished collective, peers may have sent data that nobody will receive. MPI would
  // deliver it to the next communicator that gets this one's context, so that one is kept.
  if (!abandoned_ && !mpi_.finalized()) mpi_.comm_free(&comm_);
  if (requests_.idle()) return;
  for (auto& block : memory_) std::ignore = block.release();
}

std::byte* MpiDataTransport::allocate(size_t bytes) {
  return memory_.emplace_back(new std::byte[bytes]).get();
}

void MpiDataTransport::send(size_t member, ByteView data) {
  if (data.empty()) return;
  requests_.start("MPI_Isend", mpi_.isend, data.data(), static_cast<int>(data.size()),
                  mpi_.constants.byte, static_cast<int>(member), 0, comm_);
}

void MpiDataTransport::receive(size_t member, std::span<std::byte> data) {
  if (data.empty()) return;
  requests_.start("MPI_Irecv", mpi_.irecv, data.data(), static_cast<int>(data.size()),
                  mpi_.constants.byte, static_cast<int>(member), 0, comm_);
}

Pollable& MpiDataTransport::sum(std::byte* data, size_t count, MpiHandle datatype) {
  requests_.start("MPI_Iallreduce", mpi_.iallreduce, mpi_.constants.in_place, data,
                  static_cast<int>(count), datatype, mpi_.constants.sum, comm_);
  return *this;
}

Pollable& MpiDataTransport::broadcast(std::span<std::byte> data, size_t root) {
  requests_.start("MPI_Ibcast", mpi_.ibcast, data.data(), static_cast<int>(data.size()),
                  mpi_.constants.byte, static_cast<int>(root), comm_);
  return *this;
}

MpiControlTransport::~MpiControlTransport() {
  if (!sends_.idle()) std::ignore = in_flight_.release();
  for (auto& [member, inbox] : inboxes_) {
    inbox.request.cancel();
    if (!inbox.request.idle()) std::ignore = inbox.piece.release();
  }
}

void MpiControlTransport::send(size_t member, ByteView message) {
  outbox_.push_frame(Raw{message});
  while (!outbox_.empty()) {
    const ByteView part = outbox_.pop_bytes(kPieceBytes - sizeof(uint32_t));
    Bytes& piece = in_flight_->emplace_back();
    Writer writer(piece);
    writer.put(static_cast<uint32_t>(part.size()));
    writer.append(part.data(), part.size());
    sends_.start("MPI_Isend", mpi_.isend, piece.data(), static_cast<int>(piece.size()),
                 mpi_.constants.byte, ranks_[member], tag_, comm_);
  }
}

bool MpiControlTransport::flush() {
  if (!sends_.arrived()) return false;
  in_flight_->clear();
  return true;
}

// A receive is posted only for what is needed or has come, so none is open between rounds.
std::optional<ByteView> MpiControlTransport::receive(size_t member, bool needed) {
  Inbox& inbox = inboxes_.try_emplace(member, mpi_).first->second;
  if (!inbox.piece) inbox.piece = std::make_unique<Bytes>(kPieceBytes);
  while (true) {
    if (const std::optional<ByteView> frame = inbox.frames.pop_frame()) return frame;
    if (inbox.request.idle()) {
      if (!needed && !mpi_.has_message(ranks_[member], tag_, comm_)) return std::nullopt;
      inbox.request.start("MPI_Irecv", mpi_.irecv, inbox.piece->data(),
                          static_cast<int>(kPieceBytes), mpi_.constants.byte, ranks_[member], tag_,
                          comm_);
    }
    if (!inbox.request.arrived()) return std::nullopt;
    Reader reader(*inbox.piece);
    inbox.frames.push_bytes(reader.take(reader.get<uint32_t>()));
  }
}

}  // namespace hvd
