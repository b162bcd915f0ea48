// Vectors of elements and their loads and stores, for the host and the device.
#pragma once

#include "common/dtype.h"

namespace triops {

// Adjacent values that one lane takes.
template <typename T, int kCount>
struct alignas(kCount * sizeof(T)) AlignedArray {
  T values[kCount];

  TRIOPS_INLINE void operator+=(const AlignedArray other) {
    for (int i = 0; i < kCount; ++i) values[i] += other.values[i];
  }
};

// What a vector is copied as, because nvcc would split a copy of a struct into its elements.
#ifdef __CUDACC__
using VectorBits = uint4;
#else
using VectorBits = Vec128<uint32_t>;
#endif

template <typename T>
TRIOPS_INLINE Vec128<T> load_vector(const void* address) {
  return bit_cast<Vec128<T>>(*static_cast<const VectorBits*>(address));
}

template <typename T>
TRIOPS_INLINE void store_vector(void* address, const Vec128<T>& vector) {
  *static_cast<VectorBits*>(address) = bit_cast<VectorBits>(vector);
}

// Rounds a vector's worth of values. A GPU converts half types in pairs, in half the instructions.
template <typename T>
TRIOPS_INLINE Vec128<T> from_acc_vector(const Acc<T>* values) {
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(T) == 2) {
    Vec128<uint32_t> pairs;
    for (int i = 0; i < Vec128<uint32_t>::kSize; ++i) {
      const float low = values[2 * i];
      const float high = values[2 * i + 1];
      pairs.values[i] = std::is_same_v<T, Half>
                            ? bit_cast<uint32_t>(__floats2half2_rn(low, high))
                            : bit_cast<uint32_t>(__floats2bfloat162_rn(low, high));
    }
    return bit_cast<Vec128<T>>(pairs);
  } else
#endif
  {
    Vec128<T> vector;
    for (int i = 0; i < Vec128<T>::kSize; ++i) vector.values[i] = from_acc_type<T>(values[i]);
    return vector;
  }
}

}  // namespace triops
