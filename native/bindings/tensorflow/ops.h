#pragma once

#include <optional>
#include <string>
#include <vector>

#include "algorithms/collective.h"

namespace hvd::tf {

// In the notation of TensorFlow's op definitions.
struct OpDefinition {
  std::string name;
  std::vector<std::string> inputs;
  std::vector<std::string> outputs;
  std::vector<std::string> attributes;
};

// Registers the op with its shape function and its kernel. The one without a kind is the query.
void register_op(const OpDefinition& definition, std::optional<Kind> kind);

}  // namespace hvd::tf
