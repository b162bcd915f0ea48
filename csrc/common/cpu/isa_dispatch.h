// Run-time selection of the instruction set that the CPU kernels use.
#pragma once

#include "common/int_math.h"
#include "common/tuning.h"

// MSVC has no vector types. TRIOPS_NO_VECTOR_TYPES makes another compiler build the same code.
#if defined(__GNUC__) && !defined(TRIOPS_NO_VECTOR_TYPES)
#define TRIOPS_VECTOR_TYPES
#endif

#if defined(__x86_64__) && defined(TRIOPS_VECTOR_TYPES)
#define TRIOPS_X86_DISPATCH
#endif

#if defined(_MSC_VER) && !defined(__clang__)
#define TRIOPS_SIMD
#define TRIOPS_NO_UNROLL
#else
#define TRIOPS_SIMD _Pragma("omp simd")
// For a short loop, such as a reduction that would be unrolled before it could be vectorized.
#define TRIOPS_NO_UNROLL _Pragma("GCC unroll 1")
#endif

namespace triops {

// Floats in the widest vector. Loops of this fixed length become whole vector instructions.
constexpr int kLanes = 16;

// The baseline is what the compiler targets by default: SSE2 on x86-64, NEON on aarch64.
enum class SimdLevel : int { kBaseline, kAvx2, kAvx512 };

TRIOPS_INLINE SimdLevel get_simd_level() {
  SimdLevel level = SimdLevel::kBaseline;
#ifdef TRIOPS_X86_DISPATCH
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) level = SimdLevel::kAvx2;
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl")) {
    level = SimdLevel::kAvx512;
  }
#endif
  return min(level, get_override_or(TuningParam::simd_level, level));
}

#ifdef TRIOPS_X86_DISPATCH
#define TRIOPS_AVX512 __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,fma,f16c")))
#define TRIOPS_AVX2 __attribute__((target("avx2,fma,f16c")))

template <typename Body>
TRIOPS_AVX512 __attribute__((flatten)) void run_avx512(const Body& body) {
  body.template operator()<SimdLevel::kAvx512>();
}

template <typename Body>
TRIOPS_AVX2 __attribute__((flatten)) void run_avx2(const Body& body) {
  body.template operator()<SimdLevel::kAvx2>();
}
#endif

// Runs body<kLevel>(), compiled for the processor's widest instruction set.
template <typename Body>
void dispatch_isa(const Body& body) {
#ifdef TRIOPS_X86_DISPATCH
  if (get_simd_level() == SimdLevel::kAvx512) return run_avx512(body);
  if (get_simd_level() == SimdLevel::kAvx2) return run_avx2(body);
#endif
  body.template operator()<SimdLevel::kBaseline>();
}

}  // namespace triops
