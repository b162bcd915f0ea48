// The integer arithmetic that host and device code share.
#pragma once

#include <cstdint>

#include "common/macros.h"

namespace triops {

constexpr int kWarpSize = 32;
constexpr int kVectorBytes = 16;
constexpr int kSectorBytes = 32;
constexpr int kCacheLineBytes = 128;  // Of a GPU.

template <typename T>
TRIOPS_INLINE constexpr T min(T a, T b) {
  return b < a ? b : a;
}

template <typename T>
TRIOPS_INLINE constexpr T max(T a, T b) {
  return a < b ? b : a;
}

template <typename T>
TRIOPS_INLINE constexpr T clamp(T value, T low, T high) {
  return min(max(value, low), high);
}

template <typename T, typename U>
TRIOPS_INLINE constexpr T ceil_div(T value, U divisor) {
  return (value + static_cast<T>(divisor) - 1) / static_cast<T>(divisor);
}

template <typename T, typename U>
TRIOPS_INLINE constexpr T round_up(T value, U multiple) {
  return ceil_div(value, multiple) * static_cast<T>(multiple);
}

TRIOPS_INLINE bool is_vector_aligned(const void* pointer) {
  return reinterpret_cast<uintptr_t>(pointer) % kVectorBytes == 0;
}

}  // namespace triops
