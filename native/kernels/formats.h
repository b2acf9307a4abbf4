#pragma once

// A format says how stored elements become lanes to compute on, and back:
//
//   Element  a type of the stored element's size
//   Packed   the vector that one load reads
//   Lanes    the vector to compute on; a Packed unpacks into kParts of them
//
// Lanes never interact, so the parts may take the elements in whatever order is cheapest.

#include <type_traits>

#include "kernels/vectors.h"

namespace hvd::HVD_ISA {

template <class T>
struct Plain {
  using Element = T;
  using Packed = Vec<T>;
  using Lanes = Vec<T>;
  static constexpr size_t kParts = 1;

  HVD_INLINE static Lanes unpack(Packed packed, size_t /*part*/) { return packed; }
  HVD_INLINE static Packed pack(const Lanes* parts) { return parts[0]; }
};

struct Float16 {
  using Element = uint16_t;
  using Packed = Halves;
  using Lanes = Floats;
  static constexpr size_t kParts = 1;

  HVD_INLINE static Lanes unpack(Packed packed, size_t /*part*/) { return from_float16(packed); }
  HVD_INLINE static Packed pack(const Lanes* parts) { return to_float16(parts[0]); }
};

// Splitting into even and odd elements needs no shuffle. Packing rounds to nearest even. It keeps a
// NaN whose lower half is zero, as in every NaN that arithmetic on bfloat16 values makes.
struct BFloat16 {
  using Element = uint16_t;
  using Packed = Words;
  using Lanes = Floats;
  static constexpr size_t kParts = 2;

  HVD_INLINE static Lanes unpack(Packed packed, size_t part) {
    return bits_as<Floats>(part == 0 ? packed << 16 : packed & 0xffff0000);
  }
  HVD_INLINE static Packed pack(const Lanes* parts) {
    const auto even = bits_as<Words>(parts[0]);
    const auto odd = bits_as<Words>(parts[1]);
    const auto kept = bits_as<Vec<uint16_t>>(join_halves(even >> 16, odd));
    const auto dropped = bits_as<Vec<uint16_t>>(join_halves(even, odd << 16));
    // A true comparison is -1.
    const auto round_up = bits_as<Vec<int16_t>>((dropped | (kept & 1)) ^ 0x8000) > 0;
    return bits_as<Words>(kept - bits_as<Vec<uint16_t>>(round_up));
  }
};

// One element a lane, for the conversions, which must keep the order and accept any NaN.
struct OrderedBFloat16 {
  using Element = uint16_t;
  using Packed = Halves;
  using Lanes = Floats;
  static constexpr size_t kParts = 1;

  HVD_INLINE static Lanes unpack(Packed packed, size_t /*part*/) {
    return bits_as<Floats>(convert<Words>(packed) << 16);
  }
  HVD_INLINE static Packed pack(const Lanes* parts) {
    const auto bits = bits_as<Words>(parts[0]);
    const Words rounded = bits + 0x7fff + (bits >> 16 & 1);
    return convert<Halves>((is_nan(parts[0]) ? bits : rounded) >> 16);
  }
};

// 8- and 16-bit integers in 32-bit lanes, where their sums have room.
template <class T>
struct SmallInteger {
  using Element = T;
  using Packed = Words;
  using Lanes = Vec<int32_t>;
  static constexpr size_t kParts = 4 / sizeof(T);
  static constexpr size_t kBits = 8 * sizeof(T);
  static constexpr uint32_t kMask = (1U << kBits) - 1;

  HVD_INLINE static Lanes unpack(Packed packed, size_t part) {
    if constexpr (std::is_signed_v<T>) {
      return bits_as<Lanes>(packed << (32 - kBits * (part + 1))) >> (32 - kBits);
    } else {
      return bits_as<Lanes>(packed >> (kBits * part) & kMask);
    }
  }
  HVD_INLINE static Packed pack(const Lanes* parts) {
    Packed packed{};
    HVD_UNROLL
    for (size_t p = 0; p < kParts; ++p) packed |= (bits_as<Words>(parts[p]) & kMask) << (kBits * p);
    return packed;
  }
};

// 32-bit integers in float64, where their sums are exact. Packing truncates toward zero.
template <class T>
struct IntegerAsDouble {
  using Element = T;
  using Packed = Vec<T, kVectorBytes / 2>;
  using Lanes = Doubles;
  static constexpr size_t kParts = 1;

  HVD_INLINE static Lanes unpack(Packed packed, size_t /*part*/) { return convert<Lanes>(packed); }
  HVD_INLINE static Packed pack(const Lanes* parts) { return convert<Packed>(parts[0]); }
};

// Keeps 13 bits and sets the last if any was dropped. That is two more than float16 has, and few
// enough to be exact in float32 even among bfloat16's denormals.
HVD_INLINE Doubles round_to_odd(Doubles values) {
  constexpr uint64_t kDropped = (uint64_t{1} << 40U) - 1;
  const auto bits = bits_as<Vec<uint64_t>>(values);
  return bits_as<Doubles>((bits | ((bits & kDropped) + kDropped)) & ~kDropped);
}

// Lanes that, once packed, hold `wide` rounded only once.
template <class Format>
HVD_INLINE Floats narrow_lanes(WideFloats wide) {
  if constexpr (sizeof(typename Format::Element) == 2) {
    wide = {round_to_odd(wide.low), round_to_odd(wide.high)};
  }
  return from_float64(wide);
}

// How much one load or store moves: a whole Packed, or one element in an otherwise zero Packed.
// Tails thereby run the same arithmetic as everything else.
enum class Extent : uint8_t { kVector, kElement };

template <class Format, Extent E = Extent::kVector>
HVD_INLINE typename Format::Packed load(const std::byte* data) {
  using Packed = typename Format::Packed;
  using Element = typename Format::Element;
  if constexpr (E == Extent::kVector) {
    Packed packed;
    __builtin_memcpy(&packed, data, sizeof(packed));
    return packed;
  } else {
    Element element;
    __builtin_memcpy(&element, data, sizeof(element));
    return bits_as<Packed>(Vec<Element, sizeof(Packed)>{element});
  }
}

template <class Format, Extent E = Extent::kVector>
HVD_INLINE void store(std::byte* data, typename Format::Packed packed) {
  using Element = typename Format::Element;
  if constexpr (E == Extent::kVector) {
    __builtin_memcpy(data, &packed, sizeof(packed));
  } else {
    const Element element = bits_as<Vec<Element, sizeof(packed)>>(packed)[0];
    __builtin_memcpy(data, &element, sizeof(element));
  }
}

}  // namespace hvd::HVD_ISA
