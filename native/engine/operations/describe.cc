#include "engine/operations/describe.h"

#include <algorithm>
#include <array>
#include <charconv>

namespace hvd {
namespace {

std::string shortest_text(double value) {
  std::array<char, 32> text{};
  return {text.data(), std::to_chars(text.data(), text.data() + text.size(), value).ptr};
}

// Control characters would cut a message short or break a table.
std::string quote_name(std::string_view name) {
  constexpr std::string_view kDigits = "0123456789abcdef";
  std::string text = "'";
  for (const char c : name) {
    const auto code = static_cast<uint8_t>(c);
    if (code >= 0x20 && code != 0x7F) {
      text += c;
    } else {
      text += {'\\', 'x', kDigits[code / 16U], kDigits[code % 16U]};
    }
  }
  return text + "'";
}

std::string describe_tensors(const std::vector<TensorType>& tensors, size_t focus) {
  constexpr size_t kListed = 4;
  if (tensors.size() > kListed) {
    focus = std::min(focus, tensors.size() - 1);
    return std::to_string(tensors.size()) + " tensors (index " + std::to_string(focus) + ": " +
           describe(tensors[focus]) + ")";
  }
  std::string text;
  for (const TensorType& type : tensors) text += (text.empty() ? "" : " + ") + describe(type);
  return text;
}

}  // namespace

std::string_view name_of(Kind kind) {
  constexpr std::array<std::string_view, 12> kNames{
      "allreduce", "allgather", "broadcast", "alltoall", "reducescatter", "barrier",
      "join",      "reduce",    "gather",    "scatter",  "send",          "recv"};
  return kNames.at(static_cast<size_t>(kind));
}

std::string describe_ranks(std::span<const int> ranks) {
  std::string text = ranks.size() == 1 ? "rank " : "ranks ";
  for (size_t first = 0; first < ranks.size();) {
    size_t last = first;
    while (last + 1 < ranks.size() && ranks[last + 1] == ranks[last] + 1) ++last;
    if (last == first + 1) last = first;  // two neighbours read better as a list
    text += (first == 0 ? "" : ", ") + std::to_string(ranks[first]);
    if (last != first) text.append("-").append(std::to_string(ranks[last]));
    first = last + 1;
  }
  return text;
}

std::string describe(const TensorType& type) {
  std::string text = std::string(name_of(type.dtype)) + "[";
  for (size_t axis = 0; axis < type.shape.size(); ++axis) {
    if (axis != 0) text += ", ";
    text += type.shape[axis] == TensorType::kAnyRows ? "*" : std::to_string(type.shape[axis]);
  }
  return text + "]";
}

std::string describe(const Signature& signature, size_t focus) {
  std::string text(name_of(signature.kind));
  if (!signature.tensors.empty()) text += " of " + describe_tensors(signature.tensors, focus);
  if (signature.on_gpu) text += " on the GPU";
  if (reduces(signature.kind)) {
    text += ", op " + std::string(name_of(signature.op));
  }
  if (signature.prescale != 1.0) text += ", prescale " + shortest_text(signature.prescale);
  if (signature.postscale != 1.0) text += ", postscale " + shortest_text(signature.postscale);
  if (has_root(signature.kind)) text += ", root " + std::to_string(signature.root);
  if (is_message(signature.kind)) {
    text += signature.kind == Kind::kSend ? " to " : " from ";
    text += signature.root == Signature::kAnyRank ? "any rank" : describe_ranks({{signature.root}});
  }
  return text;
}

std::string describe_name(const Request& request) {
  if (request.name) return quote_name(*request.name);
  if (is_message(request.signature.kind)) return "tag " + std::to_string(request.tag);
  return "unnamed #" + std::to_string(request.sequence + 1);
}

std::string describe_call(const Request& request) {
  std::string text(name_of(request.signature.kind));
  if (request.name) text.append(" ").append(describe_name(request));
  return text + " at " + text_of(request.site);
}

std::string text_of(const CallSite& site) { return site ? *site : "an unknown place"; }

std::string_view file_and_line(std::string_view site) {
  const size_t slash = site.rfind('/');
  return slash == std::string_view::npos ? site : site.substr(slash + 1);
}

}  // namespace hvd
