#include "engine/negotiation/signature_cache.h"

#include <algorithm>
#include <bit>
#include <utility>

namespace hvd {
namespace {

// Bounds the memory of long names and large groups.
constexpr size_t kMaxBytes = size_t{4} << 20;

size_t approximate_bytes(const std::optional<std::string>& name, const Signature& signature) {
  return 128 + (name ? name->size() : 0) + (64 * signature.tensors.size());
}

// For one signature, different digests give different hashes.
uint64_t hash_of(const Signature& signature, uint64_t digest) {
  uint64_t hash = 0;
  const auto mix = [&hash](auto value) {
    hash = (std::rotl(hash, 23) ^ static_cast<uint64_t>(value)) * 0x9E3779B97F4A7C15U;
  };
  mix(signature.kind);
  mix(signature.op);
  mix(signature.root);
  mix(signature.on_gpu);
  if (!signature.strict_site.empty()) mix(std::hash<std::string>()(signature.strict_site));
  // Adding zero gives -0.0 the bits of 0.0, which it equals.
  mix(std::bit_cast<uint64_t>(signature.prescale + 0.0));
  mix(std::bit_cast<uint64_t>(signature.postscale + 0.0));
  for (const TensorType& type : signature.tensors) {
    mix(type.dtype);
    for (const int64_t length : type.shape) mix(length);
  }
  return hash ^ digest;
}

void unlist(auto& index, uint64_t hash, CacheBits::Slot slot) {
  const auto [first, last] = index.equal_range(hash);
  const auto found = std::find_if(first, last, [slot](auto& item) { return item.second == slot; });
  if (found != last) index.erase(found);
}

}  // namespace

SignatureCache::SignatureCache(size_t capacity, std::function<void(Slot)> on_evict)
    : capacity_(std::min(capacity, CacheBits::kMaxSlots)), on_evict_(std::move(on_evict)) {}

std::optional<SignatureCache::Slot> SignatureCache::find(const Request& request) const {
  if (request.name) {
    const auto found = named_.find(*request.name);
    if (found == named_.end() || entries_[found->second].signature != request.signature) {
      return std::nullopt;
    }
    return found->second;
  }
  return look_up(by_own_stack_, request.signature, request.stack_digest());
}

std::optional<SignatureCache::Slot> SignatureCache::look_up(const Index& index,
                                                            const Signature& signature,
                                                            uint64_t digest) const {
  const uint64_t hash = hash_of(signature, digest);
  for (auto [item, last] = index.equal_range(hash); item != last; ++item) {
    if (entries_[item->second].signature == signature) return item->second;
  }
  return std::nullopt;
}

const Signature& SignatureCache::use(Slot slot) {
  Entry& entry = entries_.at(slot);
  entry.used = true;
  return entry.signature;
}

void SignatureCache::insert(const std::optional<std::string>& name, const Signature& signature,
                            const Stacks& stacks) {
  std::optional<Slot> slot = name ? std::nullopt : look_up(by_all_stacks_, signature, stacks.all);
  if (!slot) slot = add({.name = name, .signature = signature, .stacks = stacks});
  if (name || !slot || !stacks.own) return;
  // The peers' stacks may vary. Those of the latest call are the best guess for the next.
  const uint64_t hash = hash_of(signature, *stacks.own);
  if (const std::optional<Slot> earlier = look_up(by_own_stack_, signature, *stacks.own)) {
    unlist(by_own_stack_, hash, *earlier);
  }
  by_own_stack_.emplace(hash, *slot);
}

std::optional<SignatureCache::Slot> SignatureCache::add(Entry entry) {
  const size_t bytes = entry.bytes = approximate_bytes(entry.name, entry.signature);
  if (capacity_ == 0 || bytes > kMaxBytes / 4) return std::nullopt;
  while (bytes_ + bytes > kMaxBytes || (free_.empty() && entries_.size() == capacity_)) {
    evict_oldest();
  }
  if (free_.empty()) {
    free_.push_back(static_cast<Slot>(entries_.size()));
    entries_.emplace_back();
  }
  const Slot slot = free_.back();
  free_.pop_back();
  bytes_ += bytes;
  if (entry.name) {
    named_.emplace(*entry.name, slot);
  } else {
    by_all_stacks_.emplace(hash_of(entry.signature, entry.stacks.all), slot);
  }
  entries_[slot] = std::move(entry);
  return slot;
}

void SignatureCache::forget(const std::string& name) {
  const auto found = named_.find(name);
  if (found != named_.end()) evict(found->second);
}

void SignatureCache::evict(Slot slot) {
  on_evict_(slot);
  const Entry entry = std::exchange(entries_[slot], {});
  if (entry.name) {
    named_.erase(*entry.name);
  } else {
    unlist(by_all_stacks_, hash_of(entry.signature, entry.stacks.all), slot);
    unlist(by_own_stack_, hash_of(entry.signature, entry.stacks.own.value_or(0)), slot);
  }
  bytes_ -= entry.bytes;
  free_.push_back(slot);
}

// The clock algorithm: names that are used once do not push out those used in every step.
void SignatureCache::evict_oldest() {
  while (true) {
    hand_ = (hand_ + 1) % entries_.size();
    Entry& entry = entries_[hand_];
    if (entry.bytes != 0 && !std::exchange(entry.used, false)) break;
  }
  evict(static_cast<Slot>(hand_));
}

}  // namespace hvd
