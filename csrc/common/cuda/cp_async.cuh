// Asynchronous copies from global to shared memory. Before sm_80 they are synchronous.
#pragma once

#include <cuda_pipeline_primitives.h>

#include "common/macros.h"

namespace triops {

// A 16-byte cp.async, which CCCL offers only without a cache hint. `last_use` marks the L2 line
// evict-first. __pipeline_commit() and __pipeline_wait_prior() apply to it.
TRIOPS_DEVICE void copy_vector_async(void* shared, const void* global, bool last_use) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
  const auto address = static_cast<unsigned>(__cvta_generic_to_shared(shared));
  if (last_use) {
    uint64_t policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
    // The mask changes nothing, but keeps the address in one register. Where ptxas splits off a
    // uniform part of it, it encodes this form of the copy as an illegal instruction.
    asm volatile(
        "cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2;" ::"r"(address & ~15U),
        "l"(global), "l"(policy)
        : "memory");
  } else {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(address), "l"(global)
                 : "memory");
  }
#else
  *static_cast<uint4*>(shared) = *static_cast<const uint4*>(global);
#endif
}

}  // namespace triops
