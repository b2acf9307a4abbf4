#pragma once

// Vector types, and the few operations that differ between instruction sets.

#include <cstddef>
#include <cstdint>

#if defined(HVD_ISA_AVX512) || defined(HVD_ISA_AVX2)
#include <immintrin.h>
#elif defined(HVD_ISA_NEON)
#include <arm_neon.h>
#endif

// Accumulators stay in registers only if their loops unroll and their functions inline.
#define HVD_INLINE [[gnu::always_inline]] inline
#define HVD_UNROLL _Pragma("GCC unroll 16")

namespace hvd::HVD_ISA {

#if defined(HVD_ISA_AVX512)
inline constexpr size_t kVectorBytes = 64;
#elif defined(HVD_ISA_AVX2)
inline constexpr size_t kVectorBytes = 32;
#else
inline constexpr size_t kVectorBytes = 16;
#endif

template <class T, size_t Bytes>
struct VectorOf {
  // GCC can drop this attribute from a `using` of a dependent type.
  typedef T Type __attribute__((vector_size(Bytes)));  // NOLINT(modernize-use-using)
};

template <class T, size_t Bytes = kVectorBytes>
using Vec = typename VectorOf<T, Bytes>::Type;

using Floats = Vec<float>;
using Doubles = Vec<double>;
using Words = Vec<uint32_t>;

using Halves = Vec<uint16_t, kVectorBytes / 2>;

// The lanes of Floats in float64. GCC would keep a single vector this wide in memory.
struct WideFloats {
  Doubles low;
  Doubles high;
};

template <class To, class From>
HVD_INLINE To bits_as(From from) {
  return __builtin_bit_cast(To, from);
}

template <class To, class From>
HVD_INLINE To convert(From from) {
  return __builtin_convertvector(from, To);
}

// Zero in the finite lanes, NaN in the others.
template <class V>
HVD_INLINE V nan_unless_finite(V values) {
  return values - values;  // NOLINT(misc-redundant-expression)
}

template <class V>
HVD_INLINE auto is_nan(V values) {
  return values != values;  // NOLINT(misc-redundant-expression)
}

template <class V>
HVD_INLINE auto is_finite(V values) {
  return nan_unless_finite(values) == 0;
}

template <class V>
HVD_INLINE bool any_bit(V vector) {
#if defined(HVD_ISA_AVX512)
  return _mm512_test_epi32_mask(bits_as<__m512i>(vector), bits_as<__m512i>(vector)) != 0;
#elif defined(HVD_ISA_AVX2)
  return _mm256_testz_si256(bits_as<__m256i>(vector), bits_as<__m256i>(vector)) == 0;
#else
  const auto words = bits_as<Vec<uint64_t>>(vector);
  return (words[0] | words[1]) != 0;
#endif
}

// The AVX-512 intrinsics below are the masked forms, with every lane on, because the plain ones
// trip GCC 12's warning about uninitialised values.

HVD_INLINE WideFloats to_float64(Floats values) {
#if defined(HVD_ISA_AVX512)
  return {_mm512_maskz_cvtps_pd(0xff, _mm512_extractf32x8_ps(values, 0)),
          _mm512_maskz_cvtps_pd(0xff, _mm512_extractf32x8_ps(values, 1))};
#elif defined(HVD_ISA_AVX2)
  return {_mm256_cvtps_pd(_mm256_castps256_ps128(values)),
          _mm256_cvtps_pd(_mm256_extractf128_ps(values, 1))};
#else
  return {Doubles{values[0], values[1]}, Doubles{values[2], values[3]}};
#endif
}

HVD_INLINE Floats from_float64(WideFloats wide) {
#if defined(HVD_ISA_AVX512)
  return _mm512_insertf32x8(_mm512_castps256_ps512(_mm512_maskz_cvtpd_ps(0xff, wide.low)),
                            _mm512_maskz_cvtpd_ps(0xff, wide.high), 1);
#elif defined(HVD_ISA_AVX2)
  return _mm256_set_m128(_mm256_cvtpd_ps(wide.high), _mm256_cvtpd_ps(wide.low));
#else
  return convert<Floats>(Vec<double, 32>{wide.low[0], wide.low[1], wide.high[0], wide.high[1]});
#endif
}

// Each word takes its lower half from `low` and its upper half from `high`.
HVD_INLINE Words join_halves(Words low, Words high) {
#if defined(HVD_ISA_AVX2)
  return bits_as<Words>(_mm256_blend_epi16(bits_as<__m256i>(low), bits_as<__m256i>(high), 0xaa));
#else
  return (low & 0xffff) | (high & 0xffff0000);
#endif
}

HVD_INLINE Floats from_float16(Halves halves) {
#if defined(HVD_ISA_AVX512)
  return _mm512_maskz_cvtph_ps(0xffff, bits_as<__m256i>(halves));
#elif defined(HVD_ISA_AVX2)
  return _mm256_cvtph_ps(bits_as<__m128i>(halves));
#elif defined(HVD_ISA_NEON)
  return vcvt_f32_f16(bits_as<float16x4_t>(halves));
#else
  const auto words = convert<Words>(halves);
  const Words shifted = (words & 0x7fff) << 13;
  const Words normal = shifted + ((127U - 15U) << 23U);
  // Lends a denormal the leading one of the smallest normal, then subtracts it.
  const auto denormal = bits_as<Words>(bits_as<Floats>(normal + (1U << 23U)) - 0x1p-14F);
  const auto exponent = bits_as<Vec<int32_t>>(shifted >> 23);
  const Words finite = exponent == 0 ? denormal : normal;
  return bits_as<Floats>((exponent == 31 ? shifted | 0x7f800000 : finite) | (words & 0x8000) << 16);
#endif
}

// Rounds to nearest even.
HVD_INLINE Halves to_float16(Floats values) {
#if defined(HVD_ISA_AVX512)
  return bits_as<Halves>(_mm512_maskz_cvtps_ph(0xffff, values, _MM_FROUND_TO_NEAREST_INT));
#elif defined(HVD_ISA_AVX2)
  return bits_as<Halves>(_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
#elif defined(HVD_ISA_NEON)
  return bits_as<Halves>(vcvt_f16_f32(values));
#else
  const Words sign = bits_as<Words>(values) & 0x80000000;
  const Words bits = bits_as<Words>(values) ^ sign;
  const auto size = bits_as<Floats>(bits);
  const Words normal = (bits - ((127U - 15U) << 23U) + 0xfff + (bits >> 13 & 1)) >> 13;
  // Floats just above 0.5 are spaced like float16's denormals, so the addition does the rounding.
  const Words denormal = bits_as<Words>(size + 0.5F) & 0x7ff;
  const Words finite = size < 0x1p-14F ? denormal : normal;
  const Words beyond = is_nan(size) ? (bits >> 13 & 0x3ff) | 0x7e00 : Words{} + 0x7c00;
  return convert<Halves>((size < 0x1p16F ? finite : beyond) | sign >> 16);
#endif
}

}  // namespace hvd::HVD_ISA
