#pragma once

#include "transport/transport.h"

namespace hvd {

// Steps in which every member sends straight to every other.
class WireStaging final : public Staging {
 public:
  WireStaging(Wire& wire, size_t members, size_t self)
      : Staging({.members = members,
                 .self = self,
                 .lane_bytes = lane_bytes_for(kStepBytes, members),
                 .shared_bytes = lane_bytes_for(kStepBytes, members)}),
        wire_(wire),
        lanes_(wire.allocate(((3 * members) + 1) * layout().lane_bytes)) {}

  std::byte* to(size_t member) override { return lane(kOutgoing, member); }
  std::byte* to_all() override { return lane(kOutgoing, layout().members); }
  const std::byte* from(size_t member) const override { return lane(kIncoming, member); }
  const std::byte* shared_by(size_t member) const override { return lane(kShared, member); }
  bool arrived() override { return wire_.arrived(); }

  Pollable& exchange(const StepSizes& sizes) override {
    const auto [members, self, lane_bytes, shared_bytes] = layout();
    // Each begins with its successor, so that they do not all send to one member at once.
    for (size_t distance = 1; distance < members; ++distance) {
      const size_t peer = (self + distance) % members;
      if (!sizes.sent.empty()) {
        wire_.send(peer, {to(peer), sizes.sent[peer]});
        wire_.receive(peer, {lane(kIncoming, peer), sizes.received[peer]});
      }
      if (!sizes.shared.empty()) {
        wire_.send(peer, {to_all(), sizes.shared[self]});
        wire_.receive(peer, {lane(kShared, peer), sizes.shared[peer]});
      }
    }
    return wire_;
  }

 private:
  static constexpr size_t kStepBytes = size_t{1} << 20;
  enum Bank : uint8_t { kIncoming, kShared, kOutgoing };

  std::byte* lane(Bank bank, size_t index) const {
    return lanes_ + (((bank * layout().members) + index) * layout().lane_bytes);
  }

  Wire& wire_;
  std::byte* lanes_;
};

}  // namespace hvd
