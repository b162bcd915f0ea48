// A SIMD register of numbers on the CPU, which goes through the same formulas as a single one.
// It is built on the vector types of gcc and clang. With other compilers it has one lane.
#pragma once

#include "common/cpu/isa_dispatch.h"
#include "common/cpu/simd_instructions.h"
#include "common/dtype.h"
#include "common/exponential.h"

namespace triops {

template <typename A, SimdLevel kLevel>
struct SimdVector {
  using Set = Instructions<kLevel>;
  using Mask = SimdVector<Bits<A>, kLevel>;  // A lane is all ones or all zeros.
#ifdef TRIOPS_VECTOR_TYPES
  // NOLINTNEXTLINE(modernize-use-using): gcc drops the attribute from a dependent alias.
  typedef A Raw __attribute__((vector_size(Set::kBytes)));
  static constexpr int kSize = Set::kBytes / sizeof(A);
#else
  using Raw = A;
  static constexpr int kSize = 1;
#endif

  Raw raw;

  SimdVector() = default;
  TRIOPS_INLINE SimdVector(A value) { Set::broadcast(value, raw); }
  // gcc's own copy goes through memory in halves of an AVX2 register, which stalls the next load.
  TRIOPS_INLINE SimdVector(const SimdVector& other)
      : raw(other.raw) {}  // NOLINT(modernize-use-equals-default)
  SimdVector& operator=(const SimdVector& other) = default;

  template <typename T>
  static TRIOPS_INLINE SimdVector load(const T* source) {
    SimdVector pack;
    if constexpr (std::is_same_v<T, A>) {
      memcpy(&pack.raw, source, sizeof(Raw));
    } else {
      Set::load_half(source, pack.raw);
    }
    return pack;
  }

  // From 1 to kSize values. The other lanes are zero.
  template <typename T>
  static TRIOPS_INLINE SimdVector load(const T* source, int64_t count) {
    if constexpr (kLevel == SimdLevel::kBaseline) {
      T padded[kSize];
      for (int i = 0; i < kSize; ++i) padded[i] = i < count ? source[i] : T{};
      return load(padded);
    } else {
      SimdVector pack;
      Set::load_first(source, count, pack.raw);
      return pack;
    }
  }

  template <typename T>
  TRIOPS_INLINE void store(T* result) const {
    if constexpr (std::is_same_v<T, A>) {
      memcpy(result, &raw, sizeof(Raw));
    } else {
      Set::store_half(raw, result);
    }
  }

  template <typename T>
  TRIOPS_INLINE void store(T* result, int64_t count) const {
    if constexpr (kLevel == SimdLevel::kBaseline) {
      T padded[kSize];
      store(padded);
      // With `count` as the loop's bound, this would become a call of memcpy.
      for (int i = 0; i < kSize; ++i) {
        if (i < count) result[i] = padded[i];
      }
    } else {
      Set::store_first(raw, count, result);
    }
  }

  // The lanes of `rest` from `count` on.
  TRIOPS_INLINE SimdVector first(int64_t count, const SimdVector& rest = 0) const {
    static constexpr A kIndexes[kLanes] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return select(load(kIndexes) < static_cast<A>(count), *this, rest);
  }

#define TRIOPS_OPERATOR(op)                                                               \
  friend TRIOPS_INLINE SimdVector operator op(const SimdVector& a, const SimdVector& b) { \
    SimdVector result;                                                                    \
    result.raw = a.raw op b.raw;                                                          \
    return result;                                                                        \
  }
  TRIOPS_OPERATOR(+)
  TRIOPS_OPERATOR(-)
  TRIOPS_OPERATOR(*)
  TRIOPS_OPERATOR(/)
  TRIOPS_OPERATOR(&)
  TRIOPS_OPERATOR(|)
  TRIOPS_OPERATOR(^)
  TRIOPS_OPERATOR(<<)
  TRIOPS_OPERATOR(>>)
#undef TRIOPS_OPERATOR

  TRIOPS_INLINE void operator+=(const SimdVector& other) { raw += other.raw; }

  friend TRIOPS_INLINE Mask operator<(const SimdVector& a, const SimdVector& b) {
    Mask mask;
    Set::template less<false>(a.raw, b.raw, mask.raw);
    return mask;
  }

  friend TRIOPS_INLINE Mask operator<=(const SimdVector& a, const SimdVector& b) {
    Mask mask;
    Set::template less<true>(a.raw, b.raw, mask.raw);
    return mask;
  }

  friend TRIOPS_INLINE Mask sign_bit(const SimdVector& value) {
    return Mask(0) - (bit_cast<Mask>(value) >> (8 * sizeof(A) - 1));
  }

  friend TRIOPS_INLINE SimdVector select(const Mask& mask, const SimdVector& when_true,
                                         const SimdVector& when_false) {
    SimdVector result;
#ifdef TRIOPS_VECTOR_TYPES
    Set::blend(mask.raw, when_true.raw, when_false.raw, result.raw);
#else
    result.raw = mask.raw != 0 ? when_true.raw : when_false.raw;
#endif
    return result;
  }

  // With a conditional expression, GCC would store both vectors and select an address.
  friend TRIOPS_INLINE SimdVector select(bool condition, const SimdVector& when_true,
                                         const SimdVector& when_false) {
    return select(Mask(Bits<A>{0} - condition), when_true, when_false);
  }
};

// A tree reduction, which vectorizes and has a short dependency chain.
template <int64_t kCount, typename A>
TRIOPS_INLINE A pairwise_sum(const A* values) {
  if constexpr (kCount == 1) {
    return values[0];
  } else {
    A halves[kCount / 2];
    for (int64_t i = 0; i < kCount / 2; ++i) halves[i] = values[i] + values[kCount / 2 + i];
    return pairwise_sum<kCount / 2>(halves);
  }
}

template <typename A, SimdLevel kLevel>
TRIOPS_INLINE A reduce_lanes(const SimdVector<A, kLevel>& pack) {
  A lanes[SimdVector<A, kLevel>::kSize];
  pack.store(lanes);
  return pairwise_sum<SimdVector<A, kLevel>::kSize>(lanes);
}

// A SimdVector is not trivially copyable, but its register is.
template <typename To, typename A, SimdLevel kLevel>
TRIOPS_INLINE To bit_cast(const SimdVector<A, kLevel>& from) {
  static_assert(sizeof(To) == sizeof(from));
  To to;
  memcpy(&to.raw, &from.raw, sizeof(from.raw));
  return to;
}

template <typename A, SimdLevel kLevel>
struct LaneTraits<SimdVector<A, kLevel>> {
  using Number = A;
  using Words = typename SimdVector<A, kLevel>::Mask;
};

}  // namespace triops
