// Loads and stores that only a GPU has.
#pragma once

#include "common/dtype.h"
#include "common/int_math.h"
#include "common/vector.h"

namespace triops {

// A load with evict-first priority.
template <typename T>
TRIOPS_DEVICE T load_streaming(const T* address) {
  return bit_cast<T>(__ldcs(reinterpret_cast<const Bits<T>*>(address)));
}

// Values in the registers that they were loaded into: as whole vectors, or else one by one. Any
// repacking would wait for the loads.
template <typename T, int kCount, bool kInVectors>
struct alignas(kVectorBytes) RegisterFragment {
  static constexpr int kBytes = kInVectors ? sizeof(T) : sizeof(Acc<T>);  // For each value.
  uint32_t words[kCount * kBytes / 4];

  // Loads value i, or the vector that starts with it.
  TRIOPS_DEVICE void load(int i, const T* source) {
    uint32_t* first = words + i * kBytes / 4;
    if constexpr (kInVectors) {
      store_vector(first, load_vector<uint32_t>(source));
    } else {
      const Bits<T> bits = bit_cast<Bits<T>>(*source);
      first[0] = static_cast<uint32_t>(bits);
      if constexpr (kBytes == 8) first[1] = static_cast<uint32_t>(bits >> 32U);
    }
  }

  TRIOPS_DEVICE Acc<T> operator[](int i) const {
    const uint32_t* first = words + i * kBytes / 4;
    if constexpr (kBytes == 8) {
      return __hiloint2double(static_cast<int>(first[1]), static_cast<int>(first[0]));
    } else {
      return to_acc_type(bit_cast<T>(static_cast<Bits<T>>(first[0] >> i * kBytes % 4 * 8)));
    }
  }
};

// Reads `kCount` values from 16-byte aligned memory into registers.
template <int kCount, typename T>
TRIOPS_DEVICE void load_aligned(const T* source, Acc<T>* values) {
#pragma unroll
  for (int first = 0; first < kCount; first += Vec128<T>::kSize) {
    const Vec128<T> vector = load_vector<T>(source + first);
#pragma unroll
    for (int i = 0; i < Vec128<T>::kSize; ++i) values[first + i] = to_acc_type(vector.values[i]);
  }
}

TRIOPS_DEVICE void prefetch_into_l2(const void* global) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(global));
}

// For words that other blocks are writing or polling. Each word is atomic, but not the vector.
TRIOPS_DEVICE Vec128<uint32_t> load_volatile(const Vec128<uint32_t>* global) {
  Vec128<uint32_t> vector;
  uint32_t* words = vector.values;
  asm volatile("ld.volatile.global.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "l"(global)
               : "memory");
  return vector;
}

TRIOPS_DEVICE Vec128<uint64_t> load_volatile(const Vec128<uint64_t>* global) {
  Vec128<uint64_t> vector;
  asm volatile("ld.volatile.global.v2.u64 {%0, %1}, [%2];"
               : "=l"(vector.values[0]), "=l"(vector.values[1])
               : "l"(global)
               : "memory");
  return vector;
}

TRIOPS_DEVICE void store_volatile(Vec128<uint32_t>* global, const Vec128<uint32_t>& vector) {
  const uint32_t* words = vector.values;
  asm volatile("st.volatile.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(global), "r"(words[0]),
               "r"(words[1]), "r"(words[2]), "r"(words[3])
               : "memory");
}

TRIOPS_DEVICE void store_volatile(Vec128<uint64_t>* global, const Vec128<uint64_t>& vector) {
  asm volatile("st.volatile.global.v2.u64 [%0], {%1, %2};" ::"l"(global), "l"(vector.values[0]),
               "l"(vector.values[1])
               : "memory");
}

}  // namespace triops
