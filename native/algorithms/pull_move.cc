// Each member reads what it needs from its peers' inputs straight into its output, so a byte is
// copied once instead of twice. One step carries the addresses. A second keeps the inputs in place
// until all have read them, and says whether all could.

#include "algorithms/pull_move.h"

#include "algorithms/host/staged.h"

namespace hvd {
namespace {

// Between pieces the engine can notice an abort.
constexpr size_t kPieceBytes = size_t{16} << 20;

struct MoveAdvert {
  PeerMemory::Permit permit;
  uintptr_t address;
};

// The part of the output that comes from a member.
Range part_from(const Job& job, size_t member) {
  if (job.kind != Kind::kBroadcast) return job.incoming[member];
  return {.begin = 0, .end = member == job.root ? job.data.size() : 0};
}

const std::byte* input_for(const Job& job, size_t member) {
  const std::byte* const input = job.data.segments().front().in;
  return job.kind == Kind::kAlltoall ? input + job.outgoing[member].begin : input;
}

}  // namespace

Task pull_move(Staging& staging, PeerMemory& memory, const Kernels& kernels, const Job& job) {
  const auto [members, self, lane_bytes, shared_bytes] = staging.layout();
  const StepSizes unused_by_shm;
  for (size_t member = 0; member < members; ++member) {
    const MoveAdvert advert{.permit = memory.permit(),
                            .address = reinterpret_cast<uintptr_t>(input_for(job, member))};
    copy_bytes(staging.to(member), &advert, sizeof advert);
  }
  co_await staging.exchange(unused_by_shm);

  std::byte* const out = job.data.segments().front().out;
  PeerMemory::Read read = PeerMemory::Read::kDone;
  for (size_t distance = 1; distance <= members; ++distance) {
    const size_t member = (self + distance) % members;
    const Range part = part_from(job, member);
    MoveAdvert advert{};
    copy_bytes(&advert, staging.from(member), sizeof advert);
    for (size_t at = 0; at < part.size() && read == PeerMemory::Read::kDone; at += kPieceBytes) {
      const size_t bytes = std::min(kPieceBytes, part.size() - at);
      if (member == self) {
        copy_bytes(out + part.begin + at, input_for(job, self) + at, bytes);
      } else {
        read =
            memory.read(member, advert.permit, advert.address + at, out + part.begin + at, bytes);
      }
      Pollable& arrived_already = staging;
      if (at + bytes < part.size()) co_await arrived_already;
    }
  }

  // If an owner has gone, the staged steps wait until the engine hears why.
  *staging.to_all() = static_cast<std::byte>(read == PeerMemory::Read::kDone);
  co_await staging.exchange(unused_by_shm);
  for (size_t member = 0; member < members; ++member) {
    if (*staging.shared_by(member) != std::byte{0}) continue;
    Task staged = run_staged(staging, kernels, job);
    co_await staged;
    co_return;
  }
}

}  // namespace hvd
