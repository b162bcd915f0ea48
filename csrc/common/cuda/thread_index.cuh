// Thread, lane and warp indices, and index arithmetic within a block.
#pragma once

#include <cuda_runtime.h>

#include "common/int_math.h"

// Lets a kernel keep references to a parameter without copying it to local memory.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 700
#define TRIOPS_GRID_CONSTANT
#else
#define TRIOPS_GRID_CONSTANT __grid_constant__
#endif

namespace triops {

constexpr unsigned kFullWarp = 0xffffffffU;

template <typename T>
TRIOPS_DEVICE T* get_dynamic_smem(int byte_offset = 0) {
  extern __shared__ __align__(kVectorBytes) unsigned char dynamic_shared_bytes[];
  return reinterpret_cast<T*>(dynamic_shared_bytes + byte_offset);
}

TRIOPS_DEVICE int thread_index() { return static_cast<int>(threadIdx.x); }
TRIOPS_DEVICE int block_threads() { return static_cast<int>(blockDim.x); }
TRIOPS_DEVICE int lane_index() { return static_cast<int>(threadIdx.x % kWarpSize); }
TRIOPS_DEVICE int warp_index() { return static_cast<int>(threadIdx.x / kWarpSize); }
TRIOPS_DEVICE int block_warps() { return static_cast<int>(blockDim.x / kWarpSize); }

// Marks a value as warp-uniform, so that branches on it need no divergence handling.
TRIOPS_DEVICE int warp_broadcast(int value) { return __shfl_sync(kFullWarp, value, 0); }

// How many lanes below this one have their bit set.
TRIOPS_DEVICE int count_lower_lanes(unsigned ballot) {
  return __popc(ballot & ((1U << lane_index()) - 1U));
}

TRIOPS_DEVICE float approx_reciprocal(int value) {
  return __fdividef(1, static_cast<float>(value));
}

// Division by a divisor that is computed on the device. A float reciprocal is exact for indices
// into shared memory; kLarge uses integer division.
template <bool kLarge = false>
class FloatDivmod {
 public:
  TRIOPS_DEVICE explicit FloatDivmod(int value)
      : value_(value), inverse_(approx_reciprocal(value)) {}

  TRIOPS_DEVICE int quotient(int dividend) const {
    if constexpr (kLarge) return dividend / value_;
    return static_cast<int>((static_cast<float>(dividend) + 0.5F) * inverse_);
  }

 private:
  int value_;
  float inverse_;
};

}  // namespace triops
