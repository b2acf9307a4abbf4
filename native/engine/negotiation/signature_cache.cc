#include "engine/negotiation/signature_cache.h"

#include <algorithm>
#include <bit>
#include <utility>

namespace hvd {
namespace {

// Bounds the memory of long names and large groups.
constexpr size_t kMaxBytes = size_t{4} << 20;

size_t approximate_bytes(const std::optional<std::string>& name,
                         const SignatureCache::Agreement& agreed) {
  size_t bytes = 128 + (name ? name->size() : 0) + (64 * agreed.signature.tensors.size());
  if (const auto& all = agreed.row_counts) {
    bytes += 64 + (all->size() * (48 + (sizeof(int64_t) * all->front().size())));
  }
  return bytes;
}

uint64_t mixed(uint64_t hash, auto value) {
  return (std::rotl(hash, 23) ^ static_cast<uint64_t>(value)) * 0x9E3779B97F4A7C15U;
}

uint64_t with_counts(uint64_t hash, std::span<const int64_t> row_counts) {
  for (const int64_t rows : row_counts) hash = mixed(hash, rows);
  return hash;
}

uint64_t hash_of(const Signature& signature) {
  uint64_t hash = 0;
  const auto mix = [&hash](auto value) { hash = mixed(hash, value); };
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

// For one signature and its counts, different digests give different hashes.
uint64_t own_hash_of(const Signature& signature, std::span<const int64_t> counts, uint64_t digest) {
  return with_counts(hash_of(signature), counts) ^ digest;
}

uint64_t common_hash_of(const SignatureCache::Agreement& agreed, uint64_t digest) {
  uint64_t hash = hash_of(agreed.signature);
  if (agreed.row_counts) {
    for (const std::vector<int64_t>& counts : *agreed.row_counts) hash = with_counts(hash, counts);
  }
  return hash ^ digest;
}

std::optional<CacheBits::Slot> look_up(const auto& index, uint64_t hash, auto test) {
  for (auto [item, last] = index.equal_range(hash); item != last; ++item) {
    if (test(item->second)) return item->second;
  }
  return std::nullopt;
}

void unlist(auto& index, uint64_t hash, CacheBits::Slot slot) {
  const auto [first, last] = index.equal_range(hash);
  const auto found = std::find_if(first, last, [slot](auto& item) { return item.second == slot; });
  if (found != last) index.erase(found);
}

}  // namespace

SignatureCache::SignatureCache(size_t capacity, size_t self, std::function<void(Slot)> on_evict)
    : capacity_(std::min(capacity, CacheBits::kMaxSlots)),
      self_(self),
      on_evict_(std::move(on_evict)) {}

std::span<const int64_t> SignatureCache::own_counts(const Agreement& agreed) const {
  return agreed.row_counts ? agreed.row_counts->at(self_) : std::span<const int64_t>();
}

bool SignatureCache::fits(Slot slot, const Signature& signature,
                          std::span<const int64_t> row_counts) const {
  const Agreement& agreed = entries_[slot].agreed;
  return agreed.signature == signature && std::ranges::equal(own_counts(agreed), row_counts);
}

std::optional<SignatureCache::Slot> SignatureCache::find(const Request& request) const {
  const auto is_it = [&](Slot slot) { return fits(slot, request.signature, request.row_counts); };
  if (request.name) {
    const auto found = named_.find(*request.name);
    if (found == named_.end() || !is_it(found->second)) return std::nullopt;
    return found->second;
  }
  return look_up(by_own_stack_,
                 own_hash_of(request.signature, request.row_counts, request.stack_digest()), is_it);
}

const SignatureCache::Agreement& SignatureCache::use(Slot slot) {
  Entry& entry = entries_.at(slot);
  entry.used = true;
  return entry.agreed;
}

void SignatureCache::insert(const std::optional<std::string>& name, Agreement agreed,
                            const Stacks& stacks) {
  if (name) {
    add({.name = name, .agreed = std::move(agreed)});
    return;
  }
  const uint64_t common_hash = common_hash_of(agreed, stacks.all);
  std::optional<Slot> slot = look_up(by_all_stacks_, common_hash, [&](Slot other) {
    const auto& [signature, row_counts] = entries_[other].agreed;
    return signature == agreed.signature && (!row_counts || *row_counts == *agreed.row_counts);
  });
  if (!slot) slot = add({.name = {}, .agreed = agreed, .common_hash = common_hash});
  if (!slot || !stacks.own) return;
  // The peers' stacks and counts may vary. Those of the latest call are the best guess for the
  // next.
  const uint64_t hash = own_hash_of(agreed.signature, own_counts(agreed), *stacks.own);
  const auto is_it = [&](Slot other) { return fits(other, agreed.signature, own_counts(agreed)); };
  if (const std::optional<Slot> earlier = look_up(by_own_stack_, hash, is_it)) {
    unlist(by_own_stack_, hash, *earlier);
  }
  entries_[*slot].own_hash = hash;
  by_own_stack_.emplace(hash, *slot);
}

std::optional<SignatureCache::Slot> SignatureCache::add(Entry entry) {
  const size_t bytes = entry.bytes = approximate_bytes(entry.name, entry.agreed);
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
    by_all_stacks_.emplace(entry.common_hash, slot);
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
    unlist(by_all_stacks_, entry.common_hash, slot);
    unlist(by_own_stack_, entry.own_hash, slot);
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
