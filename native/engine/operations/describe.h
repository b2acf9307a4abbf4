#pragma once

#include <span>
#include <string>
#include <string_view>

#include "engine/operations/request.h"

// The wording that all messages share.

namespace hvd {

std::string_view name_of(Kind kind);

// "rank 3", "ranks 0-2, 5". The ranks are sorted.
std::string describe_ranks(std::span<const int> ranks);
// "float32[2, 3]"
std::string describe(const TensorType& type);
// "allreduce of float32[2, 3], op Sum". Of a long group, it shows the tensor at index `focus`.
std::string describe(const Signature& signature, size_t focus = 0);
// "'loss'", "unnamed #4" or, for a message, "tag 0"
std::string describe_name(const Request& request);
// "allreduce 'loss' at train.py:12"
std::string describe_call(const Request& request);

std::string text_of(const CallSite& site);
// Without the folder, which may differ between hosts.
std::string_view file_and_line(std::string_view site);

}  // namespace hvd
