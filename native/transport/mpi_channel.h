#pragma once

#include <memory>

#include "transport/channel.h"
#include "transport/mpi_library.h"

// MPI touches only the buffers of these classes, never a program's tensors. A call that is
// abandoned may still complete whenever the process next enters MPI, so its buffer is never freed.

namespace hvd {

// Rounds as point-to-point messages. The communicator outlives the job and the tag is never used
// again, so a message that nobody received cannot be mistaken for a later one.
class MpiMailbox final : public Mailbox {
 public:
  MpiMailbox(const MpiLibrary& mpi, MpiHandle comm, int tag, std::vector<int> ranks, size_t self);
  ~MpiMailbox() override;

  size_t payload_limit() const override { return 0; }
  bool peer_posted() override;
  void post(ByteView head, ByteView payload) override;
  bool arrived() override;
  ByteView message(size_t member) const override { return {slot(member), kHeadBytes}; }

  bool idle() const { return sends_.idle() && receives_.idle(); }

 private:
  std::byte* slot(size_t member) const { return slots_.get() + (member * kHeadBytes); }

  const MpiLibrary& mpi_;
  MpiHandle comm_;
  int tag_;
  std::vector<int> ranks_;  // of the members, in comm_
  size_t self_;
  std::unique_ptr<std::byte[]> slots_;
  MpiRequests sends_;
  MpiRequests receives_;
};

// Steps as the vendor's alltoall and allgather, on a communicator of exactly the members.
class MpiStaging final : public Staging {
 public:
  static constexpr size_t kChunkBytes = size_t{1} << 20;

  MpiStaging(const MpiLibrary& mpi, MpiHandle comm, size_t members, size_t self);
  ~MpiStaging() override;

  std::byte* to(size_t member) override { return lane(kOutgoing, member); }
  std::byte* to_all() override { return lane(kOutgoing, layout().members); }
  Pollable& exchange(const StepSizes& sizes) override;
  bool arrived() override { return requests_.arrived(); }
  const std::byte* from(size_t member) const override { return lane(kIncoming, member); }
  const std::byte* shared_by(size_t member) const override { return lane(kShared, member); }

  // The vendor's own algorithms, in place on a buffer of kChunkBytes.
  std::byte* chunk() const { return buffers_->data.get(); }
  Pollable& sum_chunk(MpiHandle datatype, size_t count);
  Pollable& broadcast_chunk(size_t root, size_t bytes);

 private:
  enum Bank : uint8_t { kIncoming, kShared, kOutgoing };
  struct Buffers {
    std::unique_ptr<std::byte[]> data;
    std::vector<int> offsets, sent, received, shared;  // MPI may read these until the call ends
  };

  std::byte* lane(Bank bank, size_t index) const {
    return chunk() + kChunkBytes + ((bank * layout().members + index) * layout().lane_bytes);
  }

  const MpiLibrary& mpi_;
  MpiHandle comm_;
  std::unique_ptr<Buffers> buffers_;
  MpiRequests requests_;
};

}  // namespace hvd
