// Deterministic reductions and scans over lane groups, warps and blocks.
#pragma once

#include <cooperative_groups.h>
#include <cooperative_groups/reduce.h>
#include <cooperative_groups/scan.h>

#include "common/cuda/thread_index.cuh"
#include "common/int_math.h"

namespace triops {

namespace cg = cooperative_groups;

TRIOPS_DEVICE auto get_warp() { return cg::tiled_partition<kWarpSize>(cg::this_thread_block()); }

// An all-reduce of kCount values over each aligned group of `group_size` lanes, a power of two, in
// a fixed order. Only lanes that are a multiple of `spacing` apart go into one sum. CUB's and
// cooperative groups' reductions need both at compile time.
template <int kCount, typename A>
TRIOPS_DEVICE void subwarp_all_reduce_sum(A* values, int group_size, int spacing = 1) {
#pragma unroll(kCount > 4 ? 1 : 5)
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    if (distance >= group_size) break;
    if (distance < spacing) continue;
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] += __shfl_xor_sync(kFullWarp, values[i], distance);
  }
}

template <typename A>
TRIOPS_DEVICE A warp_all_reduce_sum(A value) {
  return cg::reduce(get_warp(), value, cg::plus<A>());
}

// The lanes that share one long sum, where there are too few sums for the block.
struct LaneGroup {
  int lane_rank;
  int size;
  bool active;

  TRIOPS_DEVICE bool writes() const { return active && lane_rank == 0; }
};

// Calls body(item, lane_group) for `items` sums of about `taps` terms each. The groups are as large
// as kRounds iterations of the block allow.
template <int kRounds = 1, typename Body>
TRIOPS_DEVICE void for_each_sum(int items, int taps, const Body& body) {
  int shift = 0;
  while (shift < 5 && items << (shift + 1) <= kRounds * block_threads() && taps >= 6 << shift)
    ++shift;
  const int slots = shift > 0 ? round_up(items << shift, kWarpSize) : items;
#pragma unroll 1
  for (int slot = thread_index(); slot < slots; slot += block_threads()) {
    const int item = slot >> shift;
    body(min(item, items - 1), LaneGroup{slot - (item << shift), 1 << shift, item < items});
  }
}

struct PrefixSum {
  int before;  // Of the threads before this one.
  int total;
};

// For a block of at most kMaxThreads: cub::BlockScan needs the exact size at compile time. Two
// calls need a barrier between them.
template <int kMaxThreads>
TRIOPS_DEVICE PrefixSum block_prefix_sum(int value) {
  constexpr int kWarps = kMaxThreads / kWarpSize;
  __shared__ int warp_totals[kWarps];
  const int through = cg::inclusive_scan(get_warp(), value);
  if (lane_index() == kWarpSize - 1) warp_totals[warp_index()] = through;
  __syncthreads();
  PrefixSum sum{through - value, 0};
#pragma unroll
  for (int warp = 0; warp < kWarps; ++warp) {
    if (warp == warp_index()) sum.before += sum.total;
    if (warp < block_warps()) sum.total += warp_totals[warp];
  }
  return sum;
}

}  // namespace triops
