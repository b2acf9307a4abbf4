#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "transport/channel.h"

namespace hvd {

// A pointer in Open MPI and a 32-bit integer in MPICH. On 64-bit little-endian systems either is
// passed, and stored, as the low bytes of one word.
using MpiHandle = uintptr_t;

// The values that differ between implementations. mpi4py supplies them.
struct MpiConstants {
  MpiHandle byte, uint32, uint64, float32, float64;
  MpiHandle sum;
  uintptr_t in_place;
};

// The MPI that the process has already loaded, found through a library that links to it.
class MpiLibrary {
 public:
  using Status = std::array<uint64_t, 8>;  // larger than any implementation's

  MpiLibrary(const std::string& loaded_library, const MpiConstants& values);

  void check(int code, const char* call) const;
  bool finalized() const;
  void require_running() const;
  bool has_message(int source, int tag, MpiHandle comm) const;

  MpiConstants constants;
  int (*isend)(const void*, int, MpiHandle, int, int, MpiHandle, MpiHandle*){};
  int (*irecv)(void*, int, MpiHandle, int, int, MpiHandle, MpiHandle*){};
  int (*test)(MpiHandle*, int*, Status*){};
  int (*cancel)(MpiHandle*){};
  int (*iallreduce)(uintptr_t, void*, int, MpiHandle, MpiHandle, MpiHandle, MpiHandle*){};
  int (*ibcast)(void*, int, MpiHandle, int, MpiHandle, MpiHandle*){};
  int (*comm_free)(MpiHandle*){};

 private:
  int (*iprobe_)(int, int, MpiHandle, int*, Status*){};
  int (*finalized_)(int*){};
  int (*error_string_)(int, char*, int*){};
};

// Non-blocking calls that have begun. They are polled, never waited for, so they can be abandoned.
class MpiRequests final : public Pollable {
 public:
  explicit MpiRequests(const MpiLibrary& mpi) : mpi_(mpi) {}

  // Calls `function(arguments..., &request)`.
  template <typename Function, typename... Arguments>
  void start(const char* name, Function function, Arguments... arguments) {
    mpi_.require_running();
    MpiHandle request = 0;
    mpi_.check(function(arguments..., &request), name);
    requests_.push_back(request);
  }

  bool arrived() override;
  bool idle() const { return requests_.empty(); }
  // For receives only.
  void cancel() noexcept;

 private:
  const MpiLibrary& mpi_;
  std::vector<MpiHandle> requests_;
};

}  // namespace hvd
