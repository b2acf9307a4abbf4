#include "transport/mpi_channel.h"

#include <algorithm>
#include <tuple>
#include <utility>

namespace hvd {
namespace {

const int* as_counts(const std::vector<size_t>& sizes, std::vector<int>& counts) {
  counts.resize(sizes.size());
  std::ranges::transform(sizes, counts.begin(), [](size_t size) { return static_cast<int>(size); });
  return counts.data();
}

Staging::Layout layout_for(size_t members, size_t self) {
  const size_t lane = lane_bytes_for(MpiStaging::kChunkBytes, members);
  return {.members = members, .self = self, .lane_bytes = lane, .shared_bytes = lane};
}

}  // namespace

MpiMailbox::MpiMailbox(const MpiLibrary& mpi, MpiHandle comm, int tag, std::vector<int> ranks,
                       size_t self)
    : mpi_(mpi),
      comm_(comm),
      tag_(tag),
      ranks_(std::move(ranks)),
      self_(self),
      slots_(new std::byte[ranks_.size() * kHeadBytes]),
      sends_(mpi),
      receives_(mpi) {}

MpiMailbox::~MpiMailbox() {
  receives_.cancel();
  if (!idle()) std::ignore = slots_.release();
}

bool MpiMailbox::peer_posted() {
  mpi_.require_running();
  int found = 0;
  MpiLibrary::Status status;
  mpi_.check(mpi_.iprobe(mpi_.constants.any_source, tag_, comm_, &found, &status), "MPI_Iprobe");
  return found != 0;
}

void MpiMailbox::post(ByteView head, ByteView /*payload*/) {
  copy_bytes(slot(self_), head.data(), head.size());
  const MpiHandle byte = mpi_.constants.byte;
  for (size_t member = 0; member < ranks_.size(); ++member) {
    if (member == self_) continue;
    receives_.start("MPI_Irecv", mpi_.irecv, slot(member), static_cast<int>(kHeadBytes), byte,
                    ranks_[member], tag_, comm_);
    sends_.start("MPI_Isend", mpi_.isend, slot(self_), static_cast<int>(head.size()), byte,
                 ranks_[member], tag_, comm_);
  }
}

bool MpiMailbox::arrived() {
  const bool sent = sends_.arrived();
  return receives_.arrived() && sent;
}

MpiStaging::MpiStaging(const MpiLibrary& mpi, MpiHandle comm, size_t members, size_t self)
    : Staging(layout_for(members, self)),
      mpi_(mpi),
      comm_(comm),
      buffers_(std::make_unique<Buffers>()),
      requests_(mpi) {
  buffers_->data.reset(new std::byte[kChunkBytes + ((3 * members + 1) * layout().lane_bytes)]);
  for (size_t member = 0; member < members; ++member) {
    buffers_->offsets.push_back(static_cast<int>(member * layout().lane_bytes));
  }
}

MpiStaging::~MpiStaging() {
  if (!requests_.idle()) std::ignore = buffers_.release();
}

Pollable& MpiStaging::exchange(const StepSizes& sizes) {
  const MpiHandle byte = mpi_.constants.byte;
  const int* const offsets = buffers_->offsets.data();
  if (!sizes.sent.empty()) {
    requests_.start("MPI_Ialltoallv", mpi_.ialltoallv, to(0), as_counts(sizes.sent, buffers_->sent),
                    offsets, byte, lane(kIncoming, 0),
                    as_counts(sizes.received, buffers_->received), offsets, byte, comm_);
  }
  if (!sizes.shared.empty()) {
    requests_.start("MPI_Iallgatherv", mpi_.iallgatherv, to_all(),
                    static_cast<int>(sizes.shared[layout().self]), byte, lane(kShared, 0),
                    as_counts(sizes.shared, buffers_->shared), offsets, byte, comm_);
  }
  return *this;
}

Pollable& MpiStaging::sum_chunk(MpiHandle datatype, size_t count) {
  requests_.start("MPI_Iallreduce", mpi_.iallreduce, mpi_.constants.in_place, chunk(),
                  static_cast<int>(count), datatype, mpi_.constants.sum, comm_);
  return *this;
}

Pollable& MpiStaging::broadcast_chunk(size_t root, size_t bytes) {
  requests_.start("MPI_Ibcast", mpi_.ibcast, chunk(), static_cast<int>(bytes), mpi_.constants.byte,
                  static_cast<int>(root), comm_);
  return *this;
}

}  // namespace hvd
