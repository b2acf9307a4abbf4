#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>

namespace hvd {

enum class DType : uint8_t {
  kBool,
  kInt8,
  kUInt8,
  kInt16,
  kUInt16,
  kInt32,
  kUInt32,
  kInt64,
  kUInt64,
  kFloat16,
  kBFloat16,
  kFloat32,
  kFloat64,
  kComplex64,
  kComplex128,
};

struct DTypeInfo {
  std::string_view name;
  size_t bytes;
};

inline constexpr std::array<DTypeInfo, 15> kDTypes{{
    {"bool", 1},
    {"int8", 1},
    {"uint8", 1},
    {"int16", 2},
    {"uint16", 2},
    {"int32", 4},
    {"uint32", 4},
    {"int64", 8},
    {"uint64", 8},
    {"float16", 2},
    {"bfloat16", 2},
    {"float32", 4},
    {"float64", 8},
    {"complex64", 8},
    {"complex128", 16},
}};

constexpr std::string_view name_of(DType dtype) { return kDTypes[static_cast<size_t>(dtype)].name; }
constexpr size_t size_of(DType dtype) { return kDTypes[static_cast<size_t>(dtype)].bytes; }
constexpr bool is_integer(DType dtype) { return dtype >= DType::kInt8 && dtype <= DType::kUInt64; }
constexpr bool is_complex(DType dtype) { return dtype >= DType::kComplex64; }
// The type of a complex number's two parts, and any other type itself.
constexpr DType part_of(DType dtype) {
  if (!is_complex(dtype)) return dtype;
  return dtype == DType::kComplex64 ? DType::kFloat32 : DType::kFloat64;
}
constexpr bool is_real_float(DType dtype) {
  return dtype >= DType::kFloat16 && dtype <= DType::kFloat64;
}

}  // namespace hvd
