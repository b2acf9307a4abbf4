#include "transport/shm/peer_memory.h"

#include <sys/uio.h>

#include <array>
#include <cerrno>
#include <random>
#include <utility>

#include "common/bytes.h"

namespace hvd {
namespace {

uint64_t random_nonce() {
  std::random_device source;
  return (uint64_t{source()} << 32U) | source() | 1U;
}

iovec remote_range(uintptr_t address, size_t bytes) {
  return {.iov_base = reinterpret_cast<void*>(address),  // NOLINT(performance-no-int-to-ptr)
          .iov_len = bytes};
}

}  // namespace

PeerMemory::PeerMemory(std::vector<pid_t> pids) : pids_(std::move(pids)), nonce_(random_nonce()) {}

PeerMemory::AccessToken PeerMemory::token() const {
  return {.address = reinterpret_cast<uintptr_t>(&nonce_), .nonce = nonce_.load()};
}

PeerMemory::Read PeerMemory::read(size_t member, const AccessToken& token, uintptr_t from,
                                  std::byte* to, size_t bytes) const {
  if (pids_[member] <= 0) return Read::kRefused;
  uint64_t nonce = 0;
  const std::array<iovec, 2> local{{{to, bytes}, {&nonce, sizeof nonce}}};
  const std::array<iovec, 2> remote{remote_range(from, bytes),
                                    remote_range(token.address, sizeof nonce)};
  const ssize_t got = process_vm_readv(pids_[member], local.data(), 2, remote.data(), 2, 0);
  if (std::cmp_equal(got, bytes + sizeof nonce)) {
    return nonce == token.nonce ? Read::kDone : Read::kOwnerGone;
  }
  // A failure is to be expected if the owner has died or freed the buffer: its nonce tells.
  if (process_vm_readv(pids_[member], &local[1], 1, &remote[1], 1, 0) < 0) {
    return errno == ESRCH || errno == EFAULT ? Read::kOwnerGone : Read::kRefused;
  }
  return nonce == token.nonce ? Read::kRefused : Read::kOwnerGone;
}

std::byte* PeerMemory::scratch(size_t bytes) {
  constexpr size_t kLine = 64;
  if (scratch_.size() < bytes + kLine) scratch_.resize(bytes + kLine);
  const auto address = reinterpret_cast<uintptr_t>(scratch_.data());
  return scratch_.data() + (round_up(address, kLine) - address);
}

}  // namespace hvd
