#pragma once

#include <sys/types.h>

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <vector>

namespace hvd {

// Reads the private memory of peers with process_vm_readv. It never writes there.
//
// Each member keeps a random nonce in its own memory, and every read fetches the owner's nonce
// after the data. A match proves that the pid still names that process, and that the owner had not
// yet given its buffers back to the program.
class PeerMemory {
 public:
  struct AccessToken {
    uintptr_t address;
    uint64_t nonce;
  };
  enum class Read : uint8_t { kDone, kOwnerGone, kRefused };

  // `pids` are by member, as this process sees them; 0 for one that it cannot see.
  explicit PeerMemory(std::vector<pid_t> pids);
  PeerMemory(const PeerMemory&) = delete;
  PeerMemory& operator=(const PeerMemory&) = delete;
  ~PeerMemory() { revoke(); }

  AccessToken token() const;
  void revoke() { nonce_.store(0); }

  Read read(size_t member, const AccessToken& token, uintptr_t from, std::byte* to,
            size_t bytes) const;

  // Scratch space for what was read, kept between operations so that it stays in the cache.
  std::byte* scratch(size_t bytes);

 private:
  std::vector<pid_t> pids_;
  std::atomic<uint64_t> nonce_;
  std::vector<std::byte> scratch_;
};

}  // namespace hvd
