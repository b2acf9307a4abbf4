#include "engine/signature_cache.h"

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

}  // namespace

size_t SignatureCache::Hash::operator()(const Signature& signature) const {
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
  return hash;
}

SignatureCache::SignatureCache(size_t capacity, std::function<void(Slot)> on_evict)
    : capacity_(std::min(capacity, Summary::kMaxSlots)), on_evict_(std::move(on_evict)) {}

std::optional<SignatureCache::Slot> SignatureCache::find(const Request& request) const {
  if (request.name) {
    const auto found = named_.find(*request.name);
    if (found == named_.end() || entries_[found->second].signature != request.signature) {
      return std::nullopt;
    }
    return found->second;
  }
  const auto found = unnamed_.find(request.signature);
  return found == unnamed_.end() ? std::nullopt : std::optional(found->second);
}

const Signature& SignatureCache::use(Slot slot) {
  Entry& entry = entries_.at(slot);
  entry.used = true;
  return entry.signature;
}

void SignatureCache::insert(const std::optional<std::string>& name, const Signature& signature) {
  const size_t bytes = approximate_bytes(name, signature);
  if (capacity_ == 0 || bytes > kMaxBytes / 4 || (!name && unnamed_.contains(signature))) return;
  while (bytes_ + bytes > kMaxBytes || (free_.empty() && entries_.size() == capacity_)) {
    evict_oldest();
  }
  if (free_.empty()) {
    free_.push_back(static_cast<Slot>(entries_.size()));
    entries_.emplace_back();
  }
  const Slot slot = free_.back();
  free_.pop_back();
  entries_[slot] = {.name = name, .signature = signature, .bytes = bytes, .used = false};
  bytes_ += bytes;
  if (name) {
    named_.emplace(*name, slot);
  } else {
    unnamed_.emplace(signature, slot);
  }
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
    unnamed_.erase(entry.signature);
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
