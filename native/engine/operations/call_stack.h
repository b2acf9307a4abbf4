#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

namespace hvd {

// One of the program's frames at an unnamed call. hvdlib._core.call_stacks works these out from the
// bytecode, and defines the conditions; here they are only compared.
struct CallFrame {
  // Positions in the frame's function that its rank comes to next. A call at one of them leads to
  // the same collective on this rank as on a peer that is there now, if the peer meets `condition`.
  struct Span {
    uint64_t condition;
    uint32_t first;
    uint32_t last;
  };

  uint64_t function = 0;  // equal on ranks that run the same code
  uint32_t position = 0;
  std::string site;
  std::vector<uint64_t> conditions;  // that the frames inside this one meet
  std::vector<Span> ahead;

  static void fields(auto& self, auto visit) {
    visit(self.function, self.position, self.site, self.conditions, self.ahead);
  }
};

struct CallStack {
  uint64_t digest = 0;
  std::vector<CallFrame> frames;  // outermost first
};

// Two frames of one function, which prove that the rank in `ahead` has left out the other's call.
struct SkippedCall {
  const CallFrame* behind;
  const CallFrame* ahead;
};
std::optional<SkippedCall> find_skipped_call(const CallStack& behind, const CallStack& ahead);

// The stacks that a process set's members have sent, so that each travels only once. It is equal on
// all members. Nothing is ever forgotten, since a digest may be on its way.
class StackTable {
 public:
  struct Entry {
    CallStack stack;
    bool common = false;  // all members have been there together
  };

  bool contains(uint64_t digest) const { return entries_.contains(digest); }
  // `stack` has no frames if its sender found it here. `bytes` is its size as it travelled.
  std::shared_ptr<Entry> intern(CallStack stack, size_t bytes);

 private:
  std::unordered_map<uint64_t, std::shared_ptr<Entry>> entries_;
  size_t bytes_ = 0;
};

}  // namespace hvd
