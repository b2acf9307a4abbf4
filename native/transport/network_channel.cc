#include "transport/network_channel.h"

#include <algorithm>
#include <bit>

namespace hvd {

TreeNeighbours TreeNeighbours::of(const std::vector<size_t>& hosts, size_t self) {
  std::vector<size_t> firsts;
  std::vector<size_t> local;
  for (size_t member = 0; member < hosts.size(); ++member) {
    if (hosts[member] == firsts.size()) firsts.push_back(member);
    if (hosts[member] == hosts[self]) local.push_back(member);
  }
  TreeNeighbours neighbours;
  const auto index = static_cast<size_t>(std::ranges::find(local, self) - local.begin());
  for (size_t bit = 1; (index & bit) == 0 && index + bit < local.size(); bit *= 2) {
    neighbours.children.push_back(local[index + bit]);
  }
  // The hosts beyond a power of two hang below the others.
  const size_t host = hosts[self];
  const size_t core = std::bit_floor(firsts.size());
  if (index != 0) {
    neighbours.parent = local[index & (index - 1)];
  } else if (host >= core) {
    neighbours.parent = firsts[host - core];
  } else {
    if (host + core < firsts.size()) neighbours.children.push_back(firsts[host + core]);
    for (size_t bit = 1; bit < core; bit *= 2) neighbours.partners.push_back(firsts[host ^ bit]);
  }
  return neighbours;
}

bool TreeControlChannel::merge_with(const Merge& merge) {
  merge_ = merge;
  return true;
}

bool TreeControlChannel::peer_posted() {
  const auto has_written = [this](size_t member) {
    const std::optional<ByteView> message = transport_->receive(member, false);
    if (message) early_.emplace(member, Bytes(message->begin(), message->end()));
    return message.has_value();
  };
  return early_ || (neighbours_.parent && has_written(*neighbours_.parent)) ||
         std::ranges::any_of(neighbours_.children, has_written) ||
         std::ranges::any_of(neighbours_.partners, has_written);
}

// A child may be waiting for a peer to begin the round, and an empty message tells it that one has.
void TreeControlChannel::post(ByteView head, ByteView /*payload*/) {
  merged_.assign(head.begin(), head.end());
  children_heard_ = sent_ = heard_ = 0;
  passed_down_ = false;
  for (const size_t child : neighbours_.children) {
    if (!early_ || early_->first != child) transport_->send(child, {});
  }
}

std::optional<ByteView> TreeControlChannel::take(size_t member) {
  if (early_ && early_->first == member) {
    taken_ = std::move(early_->second);
    early_.reset();
    if (!taken_.empty()) return taken_;
  }
  while (true) {
    const std::optional<ByteView> message = transport_->receive(member, true);
    if (!message || !message->empty()) return message;
  }
}

bool TreeControlChannel::gather() {
  for (; children_heard_ < neighbours_.children.size(); ++children_heard_) {
    const std::optional<ByteView> message = take(neighbours_.children[children_heard_]);
    if (!message) return false;
    merge_(merged_, *message);
  }
  return true;
}

bool TreeControlChannel::exchange() {
  for (; heard_ < (neighbours_.parent ? 1 : neighbours_.partners.size()); ++heard_) {
    const size_t peer = neighbours_.parent ? *neighbours_.parent : neighbours_.partners[heard_];
    if (sent_ == heard_) {
      transport_->send(peer, merged_);
      ++sent_;
    }
    const std::optional<ByteView> message = take(peer);
    if (!message) return false;
    if (neighbours_.parent) {
      merged_.assign(message->begin(), message->end());
    } else {
      merge_(merged_, *message);
    }
  }
  return true;
}

bool TreeControlChannel::arrived() {
  if (!passed_down_ && gather() && exchange()) {
    for (const size_t child : neighbours_.children) transport_->send(child, merged_);
    passed_down_ = true;
  }
  return transport_->flush() && passed_down_;
}

}  // namespace hvd
