#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "backends/backend.h"
#include "engine/operations/operation.h"

namespace hvd {

// A rank's end: shutdown, abort or death.
struct Departure {
  struct SetMark {
    uint64_t set;
    Mark mark;
  };

  int32_t rank = 0;
  // For a lost peer the message continues "rank 3 ...", as in "shut down". A stall is passed on to
  // the others as it is.
  Failure cause;
  // It left after losing a peer itself, so that peer deserves the blame.
  uint8_t secondary = 0;
  // Missing where the rank could not tell.
  std::vector<SetMark> marks;

  static void fields(auto& self, auto visit) {
    visit(self.rank, self.cause, self.secondary, self.marks);
  }
};

// Throws if they name a rank or a kind of failure that does not exist.
std::vector<Departure> read_departures(Reader& reader, size_t ranks);

// The error for an operation that needed these ranks.
Failure blame(std::vector<const Departure*> departures);

}  // namespace hvd
