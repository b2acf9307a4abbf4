#pragma once

#include <memory>
#include <numeric>
#include <stdexcept>
#include <string>
#include <vector>

#include "engine/operations/request.h"

namespace hvd::test {

inline std::vector<int> first_ranks(size_t count) {
  std::vector<int> ranks(count);
  std::iota(ranks.begin(), ranks.end(), 0);
  return ranks;
}

inline CallSite site_at(const std::string& site) {
  return std::make_shared<const std::string>(site);
}

inline Signature signature_of(Kind kind) {
  Signature signature;
  signature.kind = kind;
  return signature;
}

inline Signature signature_of(Kind kind, std::vector<int64_t> shape) {
  Signature signature = signature_of(kind);
  signature.tensors.push_back({.dtype = DType::kFloat32, .shape = std::move(shape)});
  return signature;
}

inline Signature allreduce_of(int64_t length) { return signature_of(Kind::kAllreduce, {length}); }

// Fails the test, by throwing, if there is no value.
template <typename Optional>
auto& must(Optional&& optional) {
  if (!optional) throw std::logic_error("a value is missing");
  return *optional;
}

inline bool mentions(const std::string& text, const std::string& part) {
  return text.find(part) != std::string::npos;
}

}  // namespace hvd::test
