// What a kernel needs from its caller, independent of torch.
#pragma once

#include <atomic>
#include <optional>
#include <stdexcept>
#include <string>

#include "common/int_math.h"

namespace triops {

// The properties of a GPU that launch plans depend on. The defaults are an H100's.
struct DeviceLimits {
  int multiprocessors = 132;
  int shared_per_multiprocessor = 228 * 1024;
  int shared_reserved_per_block = 1024;

  // The dynamic shared memory that each block can have when `blocks` share a multiprocessor.
  int shared_per_block(int blocks) const {
    constexpr int kAllocationUnit = 256;
    return shared_per_multiprocessor / blocks / kAllocationUnit * kAllocationUnit -
           shared_reserved_per_block;
  }
};

// Whether collectives may run beside the kernels. Python sets it from torch.distributed's state.
inline std::atomic<bool> shares_gpu = false;

// A cooperative launch starts only when all of its blocks fit, so one that needs every
// multiprocessor would wait for a collective, or deadlock with it. NCCL runs up to 32 blocks on the
// largest GPUs, and far fewer on those without NVLink.
inline DeviceLimits reserve_multiprocessors(DeviceLimits limits) {
  constexpr int kMaxCollectiveBlocks = 32;
  if (shares_gpu.load(std::memory_order_relaxed))
    limits.multiprocessors -= min(kMaxCollectiveBlocks, limits.multiprocessors / 3);
  return limits;
}

// For counts of blocks or warps, which kernels keep in 32 bits.
inline int checked_int32_cast(int64_t count) {
  if (count > INT32_MAX) {
    throw std::runtime_error("triops: expected a launch of fewer than 2^31 blocks or warps, got " +
                             std::to_string(count));
  }
  return static_cast<int>(count);
}

class Context {
 public:
  // Uninitialized memory on the tensors' device that lasts until the operator returns.
  virtual void* allocate_bytes(int64_t bytes) = 0;

  template <typename T>
  T* allocate(int64_t count) {
    return static_cast<T*>(allocate_bytes(count * static_cast<int64_t>(sizeof(T))));
  }

  int device = 0;
  void* stream = nullptr;
  mutable std::optional<DeviceLimits> limits;  // Cached by get_device_limits().

 protected:
  ~Context() = default;
};

}  // namespace triops
