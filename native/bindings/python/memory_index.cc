#include "bindings/python/memory_index.h"

#include <bit>
#include <utility>

namespace hvd {
namespace {

int bits_for(int64_t bytes) {
  return static_cast<int>(std::bit_width(static_cast<uint64_t>(bytes)));
}
int64_t bound_of(int bits) {
  return static_cast<int64_t>(uint64_t{1} << static_cast<unsigned>(bits));
}

int64_t period_of(const Layout& layout) {
  return layout.axes.empty() ? 0 : layout.axes.front().stride;
}

int64_t slice_of(const Layout& layout) {
  const int64_t steps = layout.axes.empty() ? 0 : layout.axes.front().last;
  return layout.end() - layout.begin - (steps * period_of(layout));
}

}  // namespace

MemoryIndex::Entry MemoryIndex::add(Access access) {
  const Layout& layout = access.layout;
  const Class kind{.writes = access.writes,
                   .extent_bits = bits_for(layout.end() - layout.begin),
                   .period = period_of(layout),
                   .slice_bits = bits_for(slice_of(layout))};
  const Key key{.cell = kind.period == 0 ? 0 : layout.begin / bound_of(kind.extent_bits),
                .offset = kind.period == 0 ? layout.begin : layout.begin % kind.period,
                .end = layout.end()};
  const auto group = classes_.try_emplace(kind).first;
  return {.group = group, .access = group->second.emplace(key, std::move(access))};
}

void MemoryIndex::remove(const Entry& entry) {
  entry.group->second.erase(entry.access);
  if (entry.group->second.empty()) classes_.erase(entry.group);
}

const MemoryIndex::Access* MemoryIndex::find_conflict(const Layout& layout, bool writes,
                                                      const Operation* except) const {
  for (const auto& [kind, accesses] : classes_) {
    if (!writes && !kind.writes) continue;
    const Key from{.cell = 0, .offset = layout.begin - bound_of(kind.extent_bits), .end = 0};
    const Access* const found = kind.period == 0
                                    ? search(accesses, from, layout.end(), layout, except)
                                    : search_strided(kind, accesses, layout, except);
    if (found != nullptr) return found;
  }
  return nullptr;
}

const MemoryIndex::Access* MemoryIndex::search(const Accesses& accesses, Key from,
                                               int64_t to_offset, const Layout& layout,
                                               const Operation* except) {
  for (auto item = accesses.lower_bound(from); item != accesses.end();) {
    const auto& [key, access] = *item;
    if (key.cell != from.cell || key.offset >= to_offset) break;
    if (access.operation != except && overlap(access.layout, layout)) return &access;
    // Any number of operations may read one tensor.
    ++item;
    const bool has_twins = item != accesses.end() && item->first == key && !access.writes;
    if (has_twins) item = accesses.upper_bound(key);
  }
  return nullptr;
}

const MemoryIndex::Access* MemoryIndex::search_strided(const Class& kind, const Accesses& accesses,
                                                       const Layout& layout,
                                                       const Operation* except) {
  // The offsets of those that may overlap. The range can wrap round the period.
  const int64_t width =
      period_of(layout) == kind.period ? slice_of(layout) : layout.end() - layout.begin;
  const int64_t count = width + bound_of(kind.slice_bits);
  const int64_t low = count >= kind.period
                          ? 0
                          : (layout.begin - bound_of(kind.slice_bits) + kind.period) % kind.period;
  const int64_t high = count >= kind.period ? kind.period : low + count;

  const int64_t cell_bytes = bound_of(kind.extent_bits);
  auto item =
      accesses.lower_bound({.cell = (layout.begin / cell_bytes) - 1, .offset = 0, .end = 0});
  while (item != accesses.end() && item->first.cell <= layout.end() / cell_bytes) {
    const int64_t cell = item->first.cell;
    for (const int64_t wrap : {int64_t{0}, kind.period}) {
      const Key from{.cell = cell, .offset = low - wrap, .end = 0};
      if (const Access* const found = search(accesses, from, high - wrap, layout, except)) {
        return found;
      }
    }
    item = accesses.lower_bound({.cell = cell + 1, .offset = 0, .end = 0});
  }
  return nullptr;
}

}  // namespace hvd
