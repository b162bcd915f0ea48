// Assigns tiles to warps. The first blocks of a launch take the heavy bins, and the others take
// consecutive tiles.
#pragma once

#include "common/cuda/thread_index.cuh"
#include "cubic_feature_sampling/cuda/tile_task.cuh"

namespace triops::cubic {

// A task, or -1, and which of how many splits of it.
struct TaskSplit {
  int task = -1;
  int split_index = 0;
  int split_count = 1;
};

// If the sampled rows were sorted as one list, a heavy bin would span some multiples of
// `heavy_bin_threshold`. Each warp of the heavy blocks looks up one multiple, and gets a split of
// the bin there.
TRIOPS_DEVICE TaskSplit find_heavy_bin(const TileArgs& args, int cloud, int search) {
  static_assert(kMaxBins <= kWarpSize * kWarpSize);
  const int multiple = args.bin_tasks.quotient(search) * kMinWarps + warp_index();
  const int rank = multiple * args.heavy_bin_threshold.value();
  int begin = 0;
  int end = 0;
  // Which of the lanes' bins is the last to begin at or before that rank.
  const auto last_begun = [&](int bin) {
    begin = end = 0;
#pragma unroll 8
    for (int segment = 0; segment < min(args.sort_layout.segments, kSampledSegments); ++segment) {
      const uint16_t* starts =
          args.get_bin_starts(cloud, segment) + min(bin, args.sort_layout.bins);
      begin += starts[0];
      end += starts[1];
    }
    return __popc(__ballot_sync(kFullWarp, begin <= rank)) - 1;
  };
  const int first = last_begun(lane_index() * kWarpSize) * kWarpSize;
  const int lane = last_begun(first + lane_index());
  begin = __shfl_sync(kFullWarp, begin, lane);
  end = __shfl_sync(kFullWarp, end, lane);
  const int64_t task =
      int64_t{first + lane} * args.bin_tasks.value() + args.bin_tasks.remainder(search);
  if (task >= args.tasks || rank >= end || end - begin <= args.heavy_bin_threshold.value())
    return {};
  const int skipped =
      args.heavy_bin_threshold.quotient(begin + args.heavy_bin_threshold.value() - 1);
  return {static_cast<int>(task), multiple - skipped,
          args.heavy_bin_threshold.quotient(end - 1) + 1 - skipped};
}

// Processes bins with more than `heavy_bin_threshold` rows, split over several warps. If `kReduce`
// is true, those warps must be in one block, because they combine partial sums in shared memory. It
// is not inlined, so that it takes no registers from the common path.
template <bool kReduce, typename Body>
__device__ __noinline__ void process_heavy_bins(const TileArgs& args, Body body) {
  const int cloud = args.heavy_blocks_per_cloud.quotient(static_cast<int>(blockIdx.x));
  const int heavy_block_index = args.heavy_blocks_per_cloud.remainder(static_cast<int>(blockIdx.x));
  const TaskSplit own = heavy_block_index < args.outside_tasks
                            ? TaskSplit{args.tasks + heavy_block_index, warp_index(), block_warps()}
                            : find_heavy_bin(args, cloud, heavy_block_index - args.outside_tasks);
  if constexpr (kReduce) {
    __shared__ int tasks[kMinWarps];
    if (lane_index() == 0) tasks[warp_index()] = own.split_index == 0 ? own.task : -1;
#pragma unroll 1
    for (const int& task : tasks) {
      __syncthreads();
      if (task >= 0) body(args, TileTask(args, cloud, task, warp_index(), kMinWarps));
    }
  } else if (own.task >= 0) {
    body(args, TileTask(args, cloud, own.task, own.split_index, own.split_count));
  }
}

// Calls body(args, task) for the block's tasks. With kReduce, all warps make the same calls.
template <bool kReduce, typename Body>
TRIOPS_DEVICE void for_each_task(const TileArgs& args, const Body& body) {
  const int block = static_cast<int>(blockIdx.x) - args.heavy_block_count;
  if (block < 0) return process_heavy_bins<kReduce>(args, body);
  const int warp = args.blocks.remainder(block) * block_warps() + warp_index();
  const int task = warp >> (__ffs(args.split_count) - 1);
  TileTask own(args, args.blocks.quotient(block), task, warp & (args.split_count - 1),
               args.split_count);
  const int rows = task < args.tasks ? own.sample_rows() : 0;
  own.exists = task < args.tasks && rows <= args.heavy_bin_threshold.value();
  own.empty = rows == 0 && args.sort_layout.segments <= kSampledSegments;
  body(args, own);
}

}  // namespace triops::cubic
