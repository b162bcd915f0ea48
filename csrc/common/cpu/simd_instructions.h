// The operations that are written for each instruction set. GCC would scalarize a comparison or a
// broadcast outside a function with that target, and no compiler vectorizes the conversions.
//
// Vectors are passed by reference, because the caller's target may have another calling convention.
#pragma once

#include <array>

#include "common/cpu/isa_dispatch.h"
#include "common/dtype.h"

#ifdef TRIOPS_X86_DISPATCH
#include <immintrin.h>
#elif defined(__aarch64__) && defined(TRIOPS_VECTOR_TYPES)
#define TRIOPS_NEON
#include <arm_neon.h>
#endif

namespace triops {

// load_half and store_half move one register of floats from and to a half type.
template <SimdLevel kLevel>
struct Instructions;

// NOLINTBEGIN(bugprone-macro-parentheses): the argument is an attribute.
#define TRIOPS_LANE_STEPS(target)                                                               \
  template <typename A, typename V>                                                             \
  target static void broadcast(A value, V& vector) {                                            \
    vector = value - V{};                                                                       \
  }                                                                                             \
  template <bool kOrEqual, typename V, typename M>                                              \
  target static void less(const V& a, const V& b, M& mask) {                                    \
    mask = (kOrEqual ? a <= b : a < b) ? ~M{} : M{};                                            \
  }                                                                                             \
  template <typename V, typename M>                                                             \
  target static void blend(const M& mask, const V& when_true, const V& when_false, V& result) { \
    result =                                                                                    \
        reinterpret_cast<decltype(when_true < when_false)>(mask) < 0 ? when_true : when_false;  \
  }
// NOLINTEND(bugprone-macro-parentheses)

template <>
struct Instructions<SimdLevel::kBaseline> {
  static constexpr int kBytes = 16;
  TRIOPS_LANE_STEPS()

#ifdef TRIOPS_NEON
  template <typename T, typename V>
  static TRIOPS_INLINE void load_half(const T* source, V& vector) {
    const uint16x4_t halves = vld1_u16(&source->bits);
    vector = std::is_same_v<T, Half> ? vcvt_f32_f16(vreinterpret_f16_u16(halves))
                                     : vreinterpretq_f32_u32(vshll_n_u16(halves, 16));
  }

  template <typename T, typename V>
  static TRIOPS_INLINE void store_half(const V& vector, T* result) {
    if constexpr (std::is_same_v<T, Half>) {
      vst1_u16(&result->bits, vreinterpret_u16_f16(vcvt_f16_f32(vector)));
    } else {
      uint32x4_t words = vreinterpretq_u32_f32(vector);
      round_to_bfloat16(words);
      vst1_u16(&result->bits,
               vmovn_u32(vbslq_u32(vceqq_f32(vector, vector), words, vdupq_n_u32(kBFloat16Nan))));
    }
  }
#else
  template <typename T, typename V>
  static TRIOPS_INLINE void load_half(const T* source, V& vector) {
    float values[sizeof(V) / sizeof(float)];
    for (float& value : values) value = to_acc_type(*source++);
    memcpy(&vector, values, sizeof(V));
  }

  template <typename T, typename V>
  static TRIOPS_INLINE void store_half(const V& vector, T* result) {
    float values[sizeof(V) / sizeof(float)];
    memcpy(values, &vector, sizeof(V));
    for (const float value : values) *result++ = from_acc_type<T>(value);
  }
#endif
};

#ifdef TRIOPS_X86_DISPATCH
template <>
struct Instructions<SimdLevel::kAvx2> {
  static constexpr int kBytes = 32;
  TRIOPS_LANE_STEPS(TRIOPS_AVX2)

  template <typename T, typename V>
  TRIOPS_AVX2 static void load_half(const T* source, V& vector) {
    vector = convert_to_float<T>(_mm_loadu_si128(reinterpret_cast<const __m128i*>(source)));
  }

  template <typename T, typename V>
  TRIOPS_AVX2 static void store_half(const V& vector, T* result) {
    _mm_storeu_si128(reinterpret_cast<__m128i*>(result), convert_from_float<T>(vector));
  }

  // The masks are of four bytes each, so the last value of a half type moves on its own.
  template <typename T, typename V>
  TRIOPS_AVX2 static void load_first(const T* source, int64_t count, V& vector) {
    const __m256i mask = first_words(count * sizeof(T) / 4);
    const auto* words = reinterpret_cast<const int*>(source);
    if constexpr (sizeof(T) == 2) {
      const __m128i is_last = _mm_cmpeq_epi16(_mm_setr_epi16(1, 2, 3, 4, 5, 6, 7, 8),
                                              _mm_set1_epi16(static_cast<int16_t>(count)));
      const __m128i last = is_last & _mm_set1_epi16(bit_cast<int16_t>(source[count - 1]));
      vector = convert_to_float<T>(_mm_maskload_epi32(words, _mm256_castsi256_si128(mask)) | last);
    } else {
      vector = reinterpret_cast<V>(_mm256_maskload_epi32(words, mask));
    }
  }

  template <typename T, typename V>
  TRIOPS_AVX2 static void store_first(const V& vector, int64_t count, T* result) {
    const __m256i mask = first_words(count * sizeof(T) / 4);
    auto* words = reinterpret_cast<int*>(result);
    if constexpr (sizeof(T) == 2) {
      const __m128i halves = convert_from_float<T>(vector);
      _mm_maskstore_epi32(words, _mm256_castsi256_si128(mask), halves);
      result[count - 1] = bit_cast<std::array<T, 8>>(halves)[count - 1];
    } else {
      _mm256_maskstore_epi32(words, mask, reinterpret_cast<__m256i>(vector));
    }
  }

 private:
  TRIOPS_AVX2 static __m256i first_words(size_t count) {
    return _mm256_cmpgt_epi32(_mm256_set1_epi32(static_cast<int>(count)),
                              _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
  }

  template <typename T>
  TRIOPS_AVX2 static __m256 convert_to_float(__m128i halves) {
    if constexpr (std::is_same_v<T, Half>) return _mm256_cvtph_ps(halves);
    return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(halves), 16));
  }

  template <typename T>
  TRIOPS_AVX2 static __m128i convert_from_float(__m256 vector) {
    if constexpr (std::is_same_v<T, Half>)
      return _mm256_cvtps_ph(vector, _MM_FROUND_TO_NEAREST_INT);
    auto words = reinterpret_cast<uint32_t __attribute__((vector_size(kBytes)))>(vector);
    round_to_bfloat16(words);
    const auto wide =
        _mm256_blendv_epi8(reinterpret_cast<__m256i>(words), _mm256_set1_epi32(kBFloat16Nan),
                           _mm256_castps_si256(_mm256_cmp_ps(vector, vector, _CMP_UNORD_Q)));
    return _mm_packus_epi32(_mm256_castsi256_si128(wide), _mm256_extracti128_si256(wide, 1));
  }
};

template <>
struct Instructions<SimdLevel::kAvx512> {
  static constexpr int kBytes = 64;
  TRIOPS_LANE_STEPS(TRIOPS_AVX512)

  // The unmasked intrinsics trigger a false -Wmaybe-uninitialized in GCC.
  static constexpr __mmask16 kAll = 0xffff;

  template <typename T, typename V>
  TRIOPS_AVX512 static void load_half(const T* source, V& vector, __mmask16 mask = kAll) {
    const __m256i halves = _mm256_maskz_loadu_epi16(mask, source);
    vector = std::is_same_v<T, Half> ? _mm512_maskz_cvtph_ps(kAll, halves)
                                     : _mm512_castsi512_ps(_mm512_maskz_slli_epi32(
                                           kAll, _mm512_maskz_cvtepu16_epi32(kAll, halves), 16));
  }

  template <typename T, typename V>
  TRIOPS_AVX512 static void store_half(const V& vector, T* result, __mmask16 mask = kAll) {
    __m256i halves;
    if constexpr (std::is_same_v<T, Half>) {
      halves = _mm512_maskz_cvtps_ph(kAll, vector, _MM_FROUND_TO_NEAREST_INT);
    } else {
      auto words = reinterpret_cast<uint32_t __attribute__((vector_size(kBytes)))>(vector);
      round_to_bfloat16(words);
      halves = _mm512_mask_cvtepi32_epi16(_mm256_set1_epi16(kBFloat16Nan),
                                          _mm512_cmp_ps_mask(vector, vector, _CMP_ORD_Q),
                                          reinterpret_cast<__m512i>(words));
    }
    _mm256_mask_storeu_epi16(result, mask, halves);
  }

  // With a mask, a part of a register takes no longer than all of it.
  template <typename T, typename V>
  TRIOPS_AVX512 static void load_first(const T* source, int64_t count, V& vector) {
    if constexpr (sizeof(T) == 2) {
      load_half(source, vector, (1U << count) - 1);
    } else {
      vector =
          reinterpret_cast<V>(_mm512_maskz_loadu_ps((1U << count * sizeof(T) / 4) - 1, source));
    }
  }

  template <typename T, typename V>
  TRIOPS_AVX512 static void store_first(const V& vector, int64_t count, T* result) {
    if constexpr (sizeof(T) == 2) {
      store_half(vector, result, (1U << count) - 1);
    } else {
      _mm512_mask_storeu_ps(result, (1U << count * sizeof(T) / 4) - 1,
                            reinterpret_cast<__m512>(vector));
    }
  }
};
#endif
#undef TRIOPS_LANE_STEPS

}  // namespace triops
