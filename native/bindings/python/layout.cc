#include "bindings/python/layout.h"

#include <algorithm>
#include <cstdlib>
#include <functional>
#include <numeric>

namespace hvd {
namespace {

using Axes = std::span<const Layout::Axis>;

int64_t reach(Axes axes) {
  int64_t sum = 0;
  for (const Layout::Axis& axis : axes) sum += axis.stride * axis.last;
  return sum;
}

// Whether some indices give an offset from `low` to `high`. Only those of the first axis that leave
// the others a chance are tried, which for slices of one array are one or two.
bool has_offset_within(Axes axes, int64_t low, int64_t high) {
  if (high < 0 || low > reach(axes)) return false;
  if (low <= 0) return true;
  int64_t unit = 0;
  for (const Layout::Axis& axis : axes) unit = std::gcd(unit, axis.stride);
  if (high / unit * unit < low) return false;

  const auto [stride, last] = axes.front();
  const Axes rest = axes.subspan(1);
  const int64_t first = std::max<int64_t>(0, (low - reach(rest) + stride - 1) / stride);
  for (int64_t index = first; index <= std::min(last, high / stride); ++index) {
    if (has_offset_within(rest, low - (index * stride), high - (index * stride))) return true;
  }
  return false;
}

}  // namespace

Layout Layout::contiguous(const std::byte* data, size_t bytes) {
  return {.begin = static_cast<int64_t>(reinterpret_cast<uintptr_t>(data)),
          .run = static_cast<int64_t>(bytes),
          .axes = {}};
}

Layout Layout::strided(int64_t address, int64_t item_bytes, std::span<const int64_t> shape,
                       std::span<const int64_t> strides) {
  Layout layout{.begin = address, .run = item_bytes, .axes = {}};
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    const int64_t last = shape[axis] - 1;
    if (last < 0) return {};
    if (last == 0) continue;
    layout.begin += std::min<int64_t>(0, strides[axis] * last);
    layout.repeats |= strides[axis] == 0;
    if (strides[axis] != 0) layout.axes.push_back({std::abs(strides[axis]), last});
  }
  std::ranges::sort(layout.axes, std::greater(), &Axis::stride);
  while (!layout.axes.empty() && layout.axes.back().stride == layout.run) {
    layout.run *= layout.axes.back().last + 1;
    layout.axes.pop_back();
  }
  return layout;
}

int64_t Layout::end() const { return begin + reach(axes) + run; }

// With b's indices counted from the end, the offsets of both add up to a fixed distance.
bool overlap(const Layout& a, const Layout& b) {
  if (a.run == 0 || b.run == 0 || a.end() <= b.begin || b.end() <= a.begin) return false;
  std::vector<Layout::Axis> axes = a.axes;
  for (const Layout::Axis& axis : b.axes) {
    const auto at =
        std::ranges::lower_bound(axes, axis.stride, std::greater(), &Layout::Axis::stride);
    if (at != axes.end() && at->stride == axis.stride) {
      at->last += axis.last;
    } else {
      axes.insert(at, axis);
    }
  }
  const int64_t distance = b.end() - b.run - a.begin;
  return has_offset_within(axes, distance - a.run + 1, distance + b.run - 1);
}

// Two runs first differ in some axis, so the first slice of that axis meets the later ones.
bool overlaps_itself(const Layout& layout) {
  for (auto axis = layout.axes.begin(); axis != layout.axes.end(); ++axis) {
    const Layout first{.begin = 0, .run = layout.run, .axes = {axis + 1, layout.axes.end()}};
    Layout later{.begin = axis->stride, .run = layout.run, .axes = {axis, layout.axes.end()}};
    --later.axes.front().last;
    if (overlap(later, first)) return true;
  }
  return layout.repeats;
}

}  // namespace hvd
