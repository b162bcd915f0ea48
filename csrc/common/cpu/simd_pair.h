// Two SIMD registers with the interface of one SimdVector. Their instructions alternate, which
// hides the latency of a long formula, and they share a loop's branches and prefetches.
#pragma once

#include "common/cpu/simd_vector.h"

namespace triops {

template <typename A, SimdLevel kLevel>
struct SimdPair {
  using Vector = SimdVector<A, kLevel>;
  using Mask = SimdPair<Bits<A>, kLevel>;
  static constexpr int kSize = 2 * Vector::kSize;

  Vector low;
  Vector high;

  SimdPair() = default;
  TRIOPS_INLINE SimdPair(A value) : low(value), high(value) {}
  TRIOPS_INLINE SimdPair(const Vector& low, const Vector& high) : low(low), high(high) {}

  template <typename T>
  static TRIOPS_INLINE SimdPair load(const T* source) {
    return {Vector::load(source), Vector::load(source + Vector::kSize)};
  }

  template <typename T>
  static TRIOPS_INLINE SimdPair load(const T* source, int64_t count) {
    if (count <= Vector::kSize) return {Vector::load(source, count), 0};
    return {Vector::load(source), Vector::load(source + Vector::kSize, count - Vector::kSize)};
  }

  template <typename T>
  TRIOPS_INLINE void store(T* result) const {
    low.store(result);
    high.store(result + Vector::kSize);
  }

  template <typename T>
  TRIOPS_INLINE void store(T* result, int64_t count) const {
    if (count <= Vector::kSize) return low.store(result, count);
    low.store(result);
    high.store(result + Vector::kSize, count - Vector::kSize);
  }

  TRIOPS_INLINE SimdPair first(int64_t count, const SimdPair& rest = 0) const {
    return {low.first(count, rest.low), high.first(count - Vector::kSize, rest.high)};
  }

#define TRIOPS_OPERATOR(Result, op)                                               \
  friend TRIOPS_INLINE Result operator op(const SimdPair& a, const SimdPair& b) { \
    return {a.low op b.low, a.high op b.high};                                    \
  }
  TRIOPS_OPERATOR(SimdPair, +)
  TRIOPS_OPERATOR(SimdPair, -)
  TRIOPS_OPERATOR(SimdPair, *)
  TRIOPS_OPERATOR(SimdPair, /)
  TRIOPS_OPERATOR(SimdPair, &)
  TRIOPS_OPERATOR(SimdPair, |)
  TRIOPS_OPERATOR(SimdPair, <<)
  TRIOPS_OPERATOR(SimdPair, >>)
  TRIOPS_OPERATOR(Mask, <)
  TRIOPS_OPERATOR(Mask, <=)
#undef TRIOPS_OPERATOR

  TRIOPS_INLINE void operator+=(const SimdPair& other) {
    low += other.low;
    high += other.high;
  }

  friend TRIOPS_INLINE Mask sign_bit(const SimdPair& value) {
    return {sign_bit(value.low), sign_bit(value.high)};
  }

  friend TRIOPS_INLINE SimdPair select(const Mask& mask, const SimdPair& when_true,
                                       const SimdPair& when_false) {
    return {select(mask.low, when_true.low, when_false.low),
            select(mask.high, when_true.high, when_false.high)};
  }

  friend TRIOPS_INLINE SimdPair select(bool condition, const SimdPair& when_true,
                                       const SimdPair& when_false) {
    return {select(condition, when_true.low, when_false.low),
            select(condition, when_true.high, when_false.high)};
  }
};

template <typename To, typename A, SimdLevel kLevel>
TRIOPS_INLINE To bit_cast(const SimdPair<A, kLevel>& from) {
  return {bit_cast<typename To::Vector>(from.low), bit_cast<typename To::Vector>(from.high)};
}

template <typename A, SimdLevel kLevel>
struct LaneTraits<SimdPair<A, kLevel>> {
  using Number = A;
  using Words = typename SimdPair<A, kLevel>::Mask;
};

}  // namespace triops
