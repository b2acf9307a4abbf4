#pragma once

#include <memory>
#include <vector>

#include "backends/backend.h"
#include "transport/mpi/library.h"

namespace hvd {

struct MpiSet {
  MpiHandle job_comm;      // of all ranks; carries the rounds
  int tag;                 // neither it nor the next was used on job_comm before
  MpiHandle set_comm;      // of the members; carries the data, and is the backend's to free
  std::vector<int> ranks;  // of the members, in job_comm
  size_t self;

  int message_tag() const { return tag + 1; }
};

std::unique_ptr<Backend> open_mpi_backend(const MpiLibrary& mpi, const MpiSet& set,
                                          const Kernels& kernels);

}  // namespace hvd
