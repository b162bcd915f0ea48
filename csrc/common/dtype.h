// The four element types: conversions, dispatch, and arrays whose type is known at run time.
#pragma once

#include <cstring>
#include <limits>
#include <type_traits>

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#endif

#include "common/int_math.h"

namespace triops {

enum class Dtype : int { kFloat16, kBFloat16, kFloat32, kFloat64 };

struct Half {
  uint16_t bits;
};

struct BFloat16 {
  uint16_t bits;
};

// The type in which sums and coordinates are kept.
template <typename T>
using Acc = std::conditional_t<std::is_same_v<T, double>, double, float>;

// The unsigned integer of T's size, for kernels that only move values.
template <typename T>
using Bits = std::conditional_t<sizeof(T) == 2, uint16_t,
                                std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>>;

TRIOPS_INLINE constexpr int get_element_size(Dtype dtype) {
  return dtype == Dtype::kFloat64 ? 8 : (dtype == Dtype::kFloat32 ? 4 : 2);
}

constexpr Dtype get_acc_dtype(Dtype dtype) {
  return dtype == Dtype::kFloat64 ? Dtype::kFloat64 : Dtype::kFloat32;
}

// By value: from a reference, nvcc would read memory byte by byte.
template <typename To, typename From>
TRIOPS_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), &from, sizeof(To));
  return to;
}

template <typename A>
TRIOPS_INLINE A quiet_nan() {
  return static_cast<A>(bit_cast<float>(0x7fc00000U));
}

// A select that the host compilers vectorize even when both sides are floating-point results.
TRIOPS_INLINE uint32_t blend(bool condition, uint32_t when_true, uint32_t when_false) {
  const uint32_t mask = 0U - static_cast<uint32_t>(condition);
  return (when_true & mask) | (when_false & ~mask);
}

TRIOPS_INLINE float to_acc_type(float value) { return value; }
TRIOPS_INLINE double to_acc_type(double value) { return value; }
TRIOPS_INLINE float to_acc_type(BFloat16 value) {
  return bit_cast<float>(uint32_t{value.bits} << 16U);
}

TRIOPS_INLINE float to_acc_type(Half value) {
#ifdef __CUDA_ARCH__
  return __half2float(__ushort_as_half(value.bits));
#else
  const uint32_t bits = value.bits;
  const uint32_t magnitude = bits & 0x7fffU;
  const uint32_t normal =
      (magnitude << 13U) + blend(magnitude >= 0x7c00U, 224U << 23U, 112U << 23U);
  const auto subnormal =
      bit_cast<uint32_t>(static_cast<float>(static_cast<int32_t>(magnitude)) * 0x1p-24F);
  return bit_cast<float>(blend(magnitude < 0x400U, subnormal, normal) | ((bits & 0x8000U) << 16U));
#endif
}

// Rounds to the nearest T, ties to even.
template <typename T>
TRIOPS_INLINE T from_acc_type(Acc<T> value) {
  return value;
}

constexpr uint32_t kBFloat16Nan = 0x7fc0U;

// For the bits of a float that is not NaN, or a vector of them.
template <typename Words>
TRIOPS_INLINE void round_to_bfloat16(Words& bits) {
  bits = (bits + 0x7fffU + ((bits >> 16U) & 1U)) >> 16U;
}

template <>
TRIOPS_INLINE BFloat16 from_acc_type<BFloat16>(float value) {
#ifdef __CUDA_ARCH__
  return {__bfloat16_as_ushort(__float2bfloat16_rn(value))};
#else
  auto bits = bit_cast<uint32_t>(value);
  const bool is_nan = (bits & 0x7fffffffU) > 0x7f800000U;
  round_to_bfloat16(bits);
  return {static_cast<uint16_t>(blend(is_nan, kBFloat16Nan, bits))};
#endif
}

template <>
TRIOPS_INLINE Half from_acc_type<Half>(float value) {
#ifdef __CUDA_ARCH__
  return {__half_as_ushort(__float2half_rn(value))};
#else
  const auto bits = bit_cast<uint32_t>(value);
  const uint32_t magnitude = bits & 0x7fffffffU;
  // Adding 0.5 leaves the value in units of the smallest subnormal, rounded by the hardware.
  const uint32_t subnormal = bit_cast<uint32_t>(bit_cast<float>(magnitude) + 0.5F) - 0x3f000000U;
  const uint32_t normal = (magnitude - (112U << 23U) + 0xfffU + ((magnitude >> 13U) & 1U)) >> 13U;
  const uint32_t finite = blend(magnitude < (113U << 23U), subnormal, min(normal, 0x7c00U));
  return {static_cast<uint16_t>(blend(magnitude > 0x7f800000U, 0x7e00U, finite) |
                                ((bits >> 16U) & 0x8000U))};
#endif
}

// Calls body<T>() with the element type.
template <typename Body>
void dispatch_dtype(Dtype dtype, const Body& body) {
  switch (dtype) {
    case Dtype::kFloat16:
      return body.template operator()<Half>();
    case Dtype::kBFloat16:
      return body.template operator()<BFloat16>();
    case Dtype::kFloat32:
      return body.template operator()<float>();
    case Dtype::kFloat64:
      return body.template operator()<double>();
  }
}

// A small contiguous argument (parameters, boxes, points) in any of the four types. Reading it
// through a run-time switch keeps its type out of the kernels' template arguments.
struct TypeErasedArray {
  void* data = nullptr;
  Dtype dtype = Dtype::kFloat32;

  TRIOPS_INLINE explicit operator bool() const { return data != nullptr; }

  // Separate from decode(), so that a GPU thread can have several loads in flight.
  TRIOPS_INLINE uint64_t fetch(int64_t index) const {
    if (dtype == Dtype::kFloat32) return static_cast<const uint32_t*>(data)[index];
    if (dtype == Dtype::kFloat64) return static_cast<const uint64_t*>(data)[index];
    return static_cast<const uint16_t*>(data)[index];
  }

  template <typename A>
  TRIOPS_INLINE A decode(uint64_t bits) const {
    if (dtype == Dtype::kFloat32) return bit_cast<float>(static_cast<uint32_t>(bits));
    if (dtype == Dtype::kFloat64) return static_cast<A>(bit_cast<double>(bits));
    if (dtype == Dtype::kFloat16) return to_acc_type(Half{static_cast<uint16_t>(bits)});
    return to_acc_type(BFloat16{static_cast<uint16_t>(bits)});
  }

  // Calls `body` with a typed pointer, so that many loads share one branch on the dtype.
#ifdef __NVCC__
#pragma nv_exec_check_disable  // `body` may be for the device alone.
#endif
  template <typename Body>
  TRIOPS_INLINE auto visit(const Body& body) const {
    if (dtype == Dtype::kFloat32) return body(static_cast<const float*>(data));
    if (dtype == Dtype::kFloat64) return body(static_cast<const double*>(data));
    if (dtype == Dtype::kFloat16) return body(static_cast<const Half*>(data));
    return body(static_cast<const BFloat16*>(data));
  }

  template <typename A>
  TRIOPS_INLINE void store(int64_t index, A value) const {
    const auto single = static_cast<float>(value);
    if (dtype == Dtype::kFloat32) {
      static_cast<float*>(data)[index] = single;
    } else if (dtype == Dtype::kFloat64) {
      static_cast<double*>(data)[index] = value;
    } else if (dtype == Dtype::kFloat16) {
      static_cast<Half*>(data)[index] = from_acc_type<Half>(single);
    } else {
      static_cast<BFloat16*>(data)[index] = from_acc_type<BFloat16>(single);
    }
  }
};

// Sixteen bytes of elements: the widest access that a GPU thread has.
template <typename T>
struct alignas(kVectorBytes) Vec128 {
  static constexpr int kSize = kVectorBytes / sizeof(T);
  T values[kSize];
};

}  // namespace triops
