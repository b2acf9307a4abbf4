#include "engine/payloads.h"

#include <algorithm>
#include <numeric>

#include "engine/negotiation/planner.h"

namespace hvd {
namespace {

// Below this, memcpy uses vectors too, and a broadcast is too short to time.
constexpr size_t kWorthAKernel = 2048;

}  // namespace

std::optional<ByteView> Payloads::of(const Operation& operation) {
  const Signature& signature = operation.signature;
  if (signature.op == ReduceOp::kAdasum || signature.on_gpu) return std::nullopt;
  const ByteView input(operation.buffers.front().in, operation.input_bytes(0));
  if (input.size() > control_.payload_limit()) return std::nullopt;
  if (signature.kind == Kind::kBroadcast) {
    if (signature.root != ranks_[self_]) return ByteView();
    if (input.size() >= kWorthAKernel) return write_for_others(input);
  }
  if (sent_.size() < input.size()) sent_.resize(input.size());
  copy(sent_.data(), input.data(), input.size());
  if (input.size() < kWorthAKernel) return ByteView(sent_).first(input.size());
  copy(control_.payload_buffer(), sent_.data(), input.size());
  return ByteView(control_.payload_buffer(), input.size());
}

void Payloads::copy(std::byte* to, const std::byte* from, size_t bytes) const {
  if (bytes < kWorthAKernel || to == from) return copy_bytes(to, from, bytes);
  const Copy whole{to, from, bytes};
  kernels_.copy({&whole, 1});
}

// No data comes the other way, so the buffer's lines are in the readers' caches.
ByteView Payloads::write_for_others(ByteView input) {
  std::byte* const buffer = control_.payload_buffer();
  choice_.write(input.size(), input.size(), true, [&](Stores stores) {
    const Copy whole{buffer, input.data(), input.size(), stores};
    kernels_.copy({&whole, 1});
  });
  return {buffer, input.size()};
}

const std::byte* Payloads::part_of(size_t member, size_t offset, size_t bytes) const {
  const ByteView payload = member == self_ ? ByteView(sent_) : control_.payload(member);
  require_valid(offset <= payload.size() && bytes <= payload.size() - offset);
  return payload.data() + offset;
}

void Payloads::deliver(Operation& operation, const RowCounts* row_counts) {
  const Signature& signature = operation.signature;
  if (reduces(signature.kind)) return reduce(operation);
  if (signature.has_row_counts()) return gather(operation, *row_counts);
  const auto root = static_cast<size_t>(std::ranges::find(ranks_, signature.root) - ranks_.begin());
  const Buffer& buffer = operation.buffers.front();
  const size_t bytes = signature.tensors.front().bytes();
  copy(buffer.out, root == self_ ? buffer.in : part_of(root, 0, bytes), bytes);
}

// All reduce in member order, and so get the same bits.
void Payloads::reduce(const Operation& operation) {
  const TensorType& type = operation.signature.tensors.front();
  const size_t members = ranks_.size();
  const Range own = share_of(operation.signature, type, ranks_, self_);
  if (own.size() == 0) return;
  for (size_t member = 0; member < members; ++member) {
    sources_[member] = part_of(member, own.begin, own.size());
  }
  kernels_.reduce(operation.signature.reduction(type.dtype, members), sources_,
                  operation.buffers.front().out, nullptr, own.size() / size_of(type.dtype));
}

void Payloads::gather(Operation& operation, const RowCounts& row_counts) const {
  const size_t row_bytes = operation.signature.tensors.front().row_bytes();
  const auto bytes_of = [row_bytes](int64_t rows) { return static_cast<size_t>(rows) * row_bytes; };
  const size_t part = operation.signature.kind == Kind::kAllgather ? 0 : self_;
  Gathered& gathered = operation.gathered.emplace_back();
  gathered.rows.reserve(row_counts.size());
  size_t total = 0;
  for (const std::vector<int64_t>& counts : row_counts) {
    total += bytes_of(gathered.rows.emplace_back(counts[part]));
  }
  const std::vector<std::byte*>& parts = operation.parts;
  std::byte* out =
      parts.empty() ? place_result(gathered, operation, operation.buffers.front(), total) : nullptr;
  for (size_t member = 0; member < row_counts.size(); ++member) {
    const std::span<const int64_t> before = std::span(row_counts[member]).first(part);
    const size_t offset = bytes_of(std::accumulate(before.begin(), before.end(), int64_t{0}));
    const size_t bytes = bytes_of(gathered.rows[member]);
    if (!parts.empty()) out = parts[member];
    copy(out, part_of(member, offset, bytes), bytes);
    out += bytes;
  }
}

}  // namespace hvd
