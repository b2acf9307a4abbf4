#pragma once

// Reductions with NCCL's faults: it rounds after each step, integers wrap even in an average, and
// minimum and maximum ignore NaN.

#include <nccl.h>

#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <string>
#include <type_traits>
#include <vector>

#include "simulator.h"

namespace sim {

struct Bfloat16 {
  uint16_t bits;

  Bfloat16(double value = 0) {
    const auto wide = std::bit_cast<uint32_t>(static_cast<float>(value));
    bits = std::isnan(value) ? 0x7FC0 : (wide + 0x7FFF + ((wide >> 16) & 1)) >> 16;
  }
  operator double() const { return std::bit_cast<float>(uint32_t{bits} << 16); }
};

template <typename Visit>
auto with_type(ncclDataType_t type, Visit visit) {
  switch (type) {
    case ncclInt8:
      return visit(int8_t());
    case ncclUint8:
      return visit(uint8_t());
    case ncclInt32:
      return visit(int32_t());
    case ncclUint32:
      return visit(uint32_t());
    case ncclInt64:
      return visit(int64_t());
    case ncclUint64:
      return visit(uint64_t());
    case ncclFloat16:
      return visit(_Float16());
    case ncclBfloat16:
      return visit(Bfloat16());
    case ncclFloat32:
      return visit(float());
    case ncclFloat64:
      return visit(double());
    default:
      violation("an unknown data type");
  }
}

inline size_t size_of(ncclDataType_t type) {
  return with_type(type, [](auto value) { return sizeof(value); });
}

template <typename T>
T combine(int op, T a, T b) {
  using Wide = std::conditional_t<std::is_integral_v<T>, uint64_t, double>;
  if (op == ncclProd) return static_cast<T>(Wide(a) * Wide(b));
  if (op != ncclMin && op != ncclMax) return static_cast<T>(Wide(a) + Wide(b));
  if constexpr (std::is_integral_v<T>) {
    return op == ncclMin ? std::min(a, b) : std::max(a, b);
  } else {
    return static_cast<T>(op == ncclMin ? std::fmin(Wide(a), Wide(b))
                                        : std::fmax(Wide(a), Wide(b)));
  }
}

// `factor` is the scalar of a PreMulSum, or empty.
inline void reduce(ncclDataType_t type, int op, const std::string& factor,
                   const std::vector<const char*>& inputs, char* out, size_t count) {
  with_type(type, [&]<typename T>(T) {
    const auto read = [](const char* at) {
      T value;
      std::memcpy(&value, at, sizeof(T));
      return value;
    };
    const bool divides_last = op == ncclAvg && std::is_integral_v<T>;
    const T scale = !factor.empty()                  ? read(factor.data())
                    : op == ncclAvg && !divides_last ? static_cast<T>(1.0 / inputs.size())
                                                     : static_cast<T>(1);
    for (size_t at = 0; at < count * sizeof(T); at += sizeof(T)) {
      T total = combine(ncclProd, read(inputs[0] + at), scale);
      for (size_t rank = 1; rank < inputs.size(); ++rank) {
        total = combine(op, total, combine(ncclProd, read(inputs[rank] + at), scale));
      }
      if constexpr (std::is_integral_v<T>) {
        if (divides_last) total = static_cast<T>(total / static_cast<T>(inputs.size()));
      }
      std::memcpy(out + at, &total, sizeof(T));
    }
  });
}

}  // namespace sim
