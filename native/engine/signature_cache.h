#pragma once

#include <functional>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "engine/request.h"
#include "engine/summary.h"

namespace hvd {

// The signatures that all members have agreed on, numbered by slot. Every member makes the same
// changes in the same order, so a slot means the same on all. A name has at most one entry, and
// lookups compare whole names and signatures, never hashes alone.
class SignatureCache {
 public:
  using Slot = Summary::Slot;

  // `on_evict` hears of each slot before it is emptied.
  SignatureCache(size_t capacity, std::function<void(Slot)> on_evict);

  std::optional<Slot> find(const Request& request) const;
  // Also marks the slot as recently used.
  const Signature& use(Slot slot);
  void insert(const std::optional<std::string>& name, const Signature& signature);
  void forget(const std::string& name);

 private:
  struct Entry {
    std::optional<std::string> name;
    Signature signature;
    size_t bytes = 0;  // 0 for an empty slot
    bool used = false;
  };
  struct Hash {
    size_t operator()(const Signature& signature) const;
  };

  void evict(Slot slot);
  void evict_oldest();

  size_t capacity_;
  std::function<void(Slot)> on_evict_;
  std::vector<Entry> entries_;
  std::vector<Slot> free_;
  std::unordered_map<std::string, Slot> named_;
  std::unordered_map<Signature, Slot, Hash> unnamed_;
  size_t bytes_ = 0;
  size_t hand_ = 0;
};

}  // namespace hvd
