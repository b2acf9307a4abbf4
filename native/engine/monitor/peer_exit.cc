#include "engine/monitor/peer_exit.h"

#include <algorithm>

namespace hvd {

std::vector<Departure> read_departures(Reader& reader, size_t ranks) {
  auto departures = reader.get<std::vector<Departure>>();
  for (const Departure& departure : departures) {
    require_sound(static_cast<size_t>(departure.rank) < ranks &&
                  departure.cause.kind <= FailureKind::kAborted);
  }
  return departures;
}

Failure blame(std::vector<const Departure*> departures) {
  const auto secondary = [](const Departure* departure) { return departure->secondary != 0; };
  if (!std::ranges::all_of(departures, secondary)) std::erase_if(departures, secondary);
  std::ranges::sort(departures, {}, &Departure::rank);

  Failure failure{.kind = FailureKind::kPeerLost, .message = "", .ranks = {}};
  for (const Departure* const departure : departures) {
    if (!failure.ranks.empty()) failure.message += "; ";
    failure.message += "rank " + std::to_string(departure->rank) + " " + departure->cause.message;
    failure.ranks.push_back(departure->rank);
  }
  return failure;
}

}  // namespace hvd
