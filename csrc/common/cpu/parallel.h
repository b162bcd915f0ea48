// Parallel loops on torch's thread pool.
#pragma once

#include <torch/csrc/stable/ops.h>

#include "common/cpu/isa_dispatch.h"
#include "common/int_math.h"

namespace triops {

inline int64_t get_thread_count() { return torch::stable::get_num_threads(); }

// Runs task(begin, end) over [0, count) on torch's threads. `cost` is the rough number of elements
// that one index touches.
template <typename Task>
void parallel_ranges(int64_t count, int64_t cost, const Task& task) {
  constexpr int64_t kCostWorthAThread = 16384;
  torch::stable::parallel_for(0, count, ceil_div(kCostWorthAThread, max<int64_t>(cost, 1)), task);
}

// Runs task<kLevel>(begin, end) in the same way, compiled for the widest instruction set.
template <typename Task>
void parallel_tasks(int64_t count, int64_t cost, const Task& task) {
  parallel_ranges(count, cost, [&](int64_t begin, int64_t end) {
    dispatch_isa([&]<SimdLevel kLevel>()
                     TRIOPS_LAMBDA_INLINE { task.template operator()<kLevel>(begin, end); });
  });
}

}  // namespace triops
