#pragma once

#include <compare>
#include <map>

#include "bindings/python/layout.h"
#include "engine/operations/operation.h"

namespace hvd {

// The memory that operations in flight read and write. A search takes logarithmic time, for slices
// of one array and for the columns of one matrix too.
class MemoryIndex {
 public:
  struct Access {
    Layout layout;
    bool writes;
    const Operation* operation;
    size_t tensor;
  };

 private:
  // Layouts of about one size and shape. That bounds how far before an address one can begin and
  // still cover it.
  struct Class {
    bool writes;
    int extent_bits;
    int64_t period;  // the outermost stride, or 0 if they are contiguous
    int slice_bits;  // the extent of one step of that axis

    auto operator<=>(const Class&) const = default;
  };
  // Strided layouts interleave, so those that begin close together are ordered by their offset in
  // the period. Contiguous ones have one cell, and their address as offset.
  struct Key {
    int64_t cell;
    int64_t offset;
    int64_t end;

    auto operator<=>(const Key&) const = default;
  };
  using Accesses = std::multimap<Key, Access>;
  using Classes = std::map<Class, Accesses>;

 public:
  struct Entry {
    Classes::iterator group;
    Accesses::iterator access;
  };

  bool empty() const { return classes_.empty(); }
  Entry add(Access access);
  void remove(const Entry& entry);
  // An access that overlaps `layout`, where either of them writes. Those of `except` do not count.
  const Access* find_conflict(const Layout& layout, bool writes, const Operation* except) const;

 private:
  static const Access* search(const Accesses& accesses, Key from, int64_t to_offset,
                              const Layout& layout, const Operation* except);
  static const Access* search_strided(const Class& kind, const Accesses& accesses,
                                      const Layout& layout, const Operation* except);

  Classes classes_;  // none is empty
};

}  // namespace hvd
