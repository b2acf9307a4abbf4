#pragma once

#include <functional>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "engine/negotiation/cache_bits.h"
#include "engine/operations/request.h"

namespace hvd {

// The signatures that all members have agreed on, numbered by slot. Every member makes the same
// changes in the same order, so a slot means the same on all. A name has at most one entry, and
// lookups compare whole names and signatures, never hashes alone.
//
// An unnamed entry also stands for the call stacks from which the members made it together. Each
// finds it by its own stack, so members that list one slot are where they were then.
class SignatureCache {
 public:
  using Slot = CacheBits::Slot;
  // Digests of call stacks.
  struct Stacks {
    uint64_t all = 0;
    std::optional<uint64_t> own;  // none if this member had joined
  };

  // `on_evict` hears of each slot before it is emptied.
  SignatureCache(size_t capacity, std::function<void(Slot)> on_evict);

  std::optional<Slot> find(const Request& request) const;
  // Also marks the slot as recently used.
  const Signature& use(Slot slot);
  void insert(const std::optional<std::string>& name, const Signature& signature,
              const Stacks& stacks);
  void forget(const std::string& name);

 private:
  struct Entry {
    std::optional<std::string> name;
    Signature signature;
    Stacks stacks;
    size_t bytes = 0;  // 0 for an empty slot
    bool used = false;
  };
  // By the hash of a signature and a digest.
  using Index = std::unordered_multimap<uint64_t, Slot>;

  std::optional<Slot> look_up(const Index& index, const Signature& signature,
                              uint64_t digest) const;
  std::optional<Slot> add(Entry entry);
  void evict(Slot slot);
  void evict_oldest();

  size_t capacity_;
  std::function<void(Slot)> on_evict_;
  std::vector<Entry> entries_;
  std::vector<Slot> free_;
  std::unordered_map<std::string, Slot> named_;
  Index by_all_stacks_;
  Index by_own_stack_;  // the one part that differs between members
  size_t bytes_ = 0;
  size_t hand_ = 0;
};

}  // namespace hvd
