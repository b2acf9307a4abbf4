#include "engine/operations/call_stack.h"

#include <algorithm>
#include <utility>

namespace hvd {
namespace {

// Past this, a stack travels with each uncached request.
constexpr size_t kStackTableBytes = size_t{2} << 20;

bool comes_to(const CallFrame& behind, const CallFrame& ahead) {
  return behind.function == ahead.function && behind.position != ahead.position &&
         std::ranges::any_of(behind.ahead, [&](const CallFrame::Span& span) {
           return span.first <= ahead.position && ahead.position <= span.last &&
                  std::ranges::count(ahead.conditions, span.condition) != 0;
         });
}

}  // namespace

std::optional<SkippedCall> find_skipped_call(const CallStack& behind, const CallStack& ahead) {
  for (const CallFrame& earlier : behind.frames) {
    for (const CallFrame& later : ahead.frames) {
      if (comes_to(earlier, later)) return SkippedCall{.behind = &earlier, .ahead = &later};
    }
  }
  return std::nullopt;
}

std::shared_ptr<StackTable::Entry> StackTable::intern(CallStack stack, size_t bytes) {
  if (const auto found = entries_.find(stack.digest); found != entries_.end()) return found->second;
  auto entry = std::make_shared<Entry>(Entry{.stack = std::move(stack)});
  if (bytes_ + bytes <= kStackTableBytes) {
    bytes_ += bytes;
    entries_.emplace(entry->stack.digest, entry);
  }
  return entry;
}

}  // namespace hvd
