// Aligned scratch memory and prefetching for the CPU kernels.
#pragma once

#include <new>
#include <vector>

#include "common/int_math.h"

namespace triops {

// A vector that straddles two cache lines takes two accesses.
template <typename T>
struct CacheLineAllocator {
  using value_type = T;
  static constexpr std::align_val_t kAlignment{64};

  CacheLineAllocator() = default;
  template <typename U>
  explicit CacheLineAllocator(const CacheLineAllocator<U>& /*other*/) {}

  T* allocate(size_t count) {
    return static_cast<T*>(::operator new(count * sizeof(T), kAlignment));
  }
  void deallocate(T* values, size_t /*count*/) { ::operator delete(values, kAlignment); }
  bool operator==(const CacheLineAllocator& /*other*/) const { return true; }
};

template <typename T>
using AlignedVector = std::vector<T, CacheLineAllocator<T>>;

// Starts loading one cache line into L2. It may lie outside the array.
template <typename T>
TRIOPS_INLINE void prefetch_line([[maybe_unused]] const T* values, [[maybe_unused]] int64_t index) {
#ifdef __GNUC__
  const uintptr_t address = reinterpret_cast<uintptr_t>(values) + index * sizeof(T);
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
#endif
}

// Prefetches the first 16 cache lines of a run. The hardware prefetcher follows a longer one.
template <typename T>
TRIOPS_INLINE void prefetch_run(const T* values, int64_t first, int64_t count) {
  constexpr int64_t kLine = 64 / sizeof(T);
  for (int64_t i = 0; i < min(count, 16 * kLine); i += kLine) prefetch_line(values, first + i);
}

}  // namespace triops
