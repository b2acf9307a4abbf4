#pragma once

#include <map>
#include <memory>

#include "common/frame_queue.h"
#include "transport/mpi/library.h"
#include "transport/transport.h"

// MPI touches only the buffers of these classes, never a program's tensors. A call that is
// abandoned may still complete whenever the process next enters MPI, so its buffer is never freed.

namespace hvd {

// On a communicator of exactly the members, which it frees if nothing can be left in it.
class MpiDataTransport final : public DataTransport {
 public:
  MpiDataTransport(const MpiLibrary& mpi, MpiHandle comm)
      : mpi_(mpi), comm_(comm), requests_(mpi_) {}
  ~MpiDataTransport() override;

  std::byte* allocate(size_t bytes) override;
  void send(size_t member, ByteView data) override;
  void receive(size_t member, std::span<std::byte> data) override;
  bool arrived() override { return requests_.arrived(); }
  void abandon() override { abandoned_ = true; }

  // The vendor's own algorithms, in place.
  Pollable& sum(std::byte* data, size_t count, MpiHandle datatype);
  Pollable& broadcast(std::span<std::byte> data, size_t root);

 private:
  const MpiLibrary mpi_;
  MpiHandle comm_;
  MpiRequests requests_;
  std::vector<std::unique_ptr<std::byte[]>> memory_;
  bool abandoned_ = false;
};

// Frames cut into pieces of a known maximum size. The communicator outlives the job and the tag is
// never used again, so a piece that nobody received cannot be mistaken for a later one.
class MpiControlTransport final : public ControlTransport {
 public:
  // `ranks` are the members', in `comm`.
  MpiControlTransport(const MpiLibrary& mpi, MpiHandle comm, int tag, std::vector<int> ranks)
      : mpi_(mpi), comm_(comm), tag_(tag), ranks_(std::move(ranks)), sends_(mpi_) {}
  ~MpiControlTransport() override;

  void send(size_t member, ByteView message) override;
  bool flush() override;
  std::optional<ByteView> receive(size_t member, bool needed) override;

 private:
  struct Inbox {
    explicit Inbox(const MpiLibrary& mpi) : request(mpi) {}
    MpiRequests request;
    std::unique_ptr<Bytes> piece;
    FrameQueue frames;
  };

  const MpiLibrary mpi_;
  const MpiHandle comm_;
  const int tag_;
  const std::vector<int> ranks_;
  MpiRequests sends_;
  std::unique_ptr<std::vector<Bytes>> in_flight_ = std::make_unique<std::vector<Bytes>>();
  FrameQueue outbox_;
  std::map<size_t, Inbox> inboxes_;
};

}  // namespace hvd
