#pragma once

#include <functional>
#include <optional>
#include <span>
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
// finds it by its own stack, so members that list one slot are where they were then. Likewise each
// finds an allgather or alltoall by its own row counts, so the slot gives all the others' counts.
class SignatureCache {
 public:
  using Slot = CacheBits::Slot;
  // Digests of call stacks.
  struct Stacks {
    uint64_t all = 0;
    std::optional<uint64_t> own;  // none if this member had joined
  };

  struct Agreement {
    Signature signature;
    std::shared_ptr<const RowCounts> row_counts;  // of every member, for the kinds that have them
  };

  // `on_evict` hears of each slot before it is emptied.
  SignatureCache(size_t capacity, size_t self, std::function<void(Slot)> on_evict);

  std::optional<Slot> find(const Request& request) const;
  // Also marks the slot as recently used.
  const Agreement& use(Slot slot);
  void insert(const std::optional<std::string>& name, Agreement agreed, const Stacks& stacks);
  void forget(const std::string& name);

 private:
  struct Entry {
    std::optional<std::string> name;
    Agreement agreed;
    uint64_t common_hash = 0;
    uint64_t own_hash = 0;
    size_t bytes = 0;  // 0 for an empty slot
    bool used = false;
  };
  // By the hash of a signature, row counts and a digest.
  using Index = std::unordered_multimap<uint64_t, Slot>;

  std::span<const int64_t> own_counts(const Agreement& agreed) const;
  bool fits(Slot slot, const Signature& signature, std::span<const int64_t> row_counts) const;
  std::optional<Slot> add(Entry entry);
  void evict(Slot slot);
  void evict_oldest();

  size_t capacity_;
  size_t self_;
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
