#pragma once

#include <algorithm>
#include <array>
#include <memory>
#include <utility>
#include <vector>

#include "algorithms/host/message_rings.h"

namespace hvd {

// Shared memory to the members of this host, and the network to the others.
class RoutedStreams final : public ByteStreams {
 public:
  // `local` joins the `local_members`, which are sorted. It may be null if this one is alone.
  RoutedStreams(std::unique_ptr<ByteStreams> network, std::shared_ptr<ByteStreams> local,
                std::vector<size_t> local_members, const Kernels& kernels)
      : network_(std::move(network)),
        local_(local ? std::move(local) : to_itself(kernels)),
        local_members_(std::move(local_members)) {}

  size_t write(size_t member, ByteView head, ByteView data) override {
    const auto [streams, index] = route(member);
    return streams->write(index, head, data);
  }
  size_t flush(size_t member) override {
    const auto [streams, index] = route(member);
    return streams->flush(index);
  }
  size_t read(size_t member, std::span<std::byte> into) override {
    const auto [streams, index] = route(member);
    return streams->read(index, into);
  }
  bool is_in_transit(size_t member) const override {
    const auto [streams, index] = route(member);
    return streams->is_in_transit(index);
  }
  bool has_ended(size_t member) const override {
    const auto [streams, index] = route(member);
    return streams->has_ended(index);
  }

 private:
  static std::shared_ptr<ByteStreams> to_itself(const Kernels& kernels) {
    struct alignas(128) Line {
      std::array<std::byte, 128> bytes;
    };
    struct Private {
      explicit Private(const Kernels& all)
          : rings(memory.front().bytes.data(), {.self = 0, .doorbells = {&unheard}}, all) {}
      Doorbell unheard;
      std::vector<Line> memory = std::vector<Line>(MessageRings::footprint(1) / sizeof(Line));
      MessageRings rings;
    };
    const auto owner = std::make_shared<Private>(kernels);
    return {owner, &owner->rings};
  }

  std::pair<ByteStreams*, size_t> route(size_t member) const {
    const auto found = std::ranges::lower_bound(local_members_, member);
    if (found == local_members_.end() || *found != member) return {network_.get(), member};
    return {local_.get(), static_cast<size_t>(found - local_members_.begin())};
  }

  const std::unique_ptr<ByteStreams> network_;
  const std::shared_ptr<ByteStreams> local_;
  const std::vector<size_t> local_members_;
};

}  // namespace hvd
