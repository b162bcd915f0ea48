// Pooling into a few large bins.
//
// Grid: `parts` blocks for each RoI, chunk of channels and bin.
// Block: for_each_bin_tile gives each warp its tiles.
// Shared memory: PartialSums' buffer.
// Synchronization: one block barrier. With parts > 1, a grid barrier in a cooperative launch.
// Preconditions: there are at most kMaxLargeBinTasks tasks.
#pragma once

#include "common/cuda/launch.cuh"
#include "common/cuda/reduce.cuh"
#include "common/cuda/thread_index.cuh"
#include "prroi_pool/cuda/large_bin_tiles.cuh"

namespace triops::prroi {

template <typename T>
__global__ void __launch_bounds__(kMaxThreads, get_large_bin_blocks_per_sm(sizeof(T), false))
    prroi_forward_large_bin_kernel(const TRIOPS_GRID_CONSTANT LargeBinArgs<T> args,
                                   const PartialSums sums, T* __restrict__ output) {
  using A = Acc<T>;
  const Params& params = args.params;
  const int lanes = args.channel_lanes.value();
  const int task = args.parts.quotient(static_cast<int>(blockIdx.x));
  const int part = args.parts.remainder(static_cast<int>(blockIdx.x));
  const int line = args.bins.quotient(task);
  const int bin = args.bins.remainder(task);
  const int roi = args.chunks.quotient(line);
  const int first_channel = args.chunks.remainder(line) * lanes;

  const Box box = Box::read(params, roi);
  const Box::Kind kind = box.kind(params.shape);
  A sum = kind == Box::Kind::kInvalid ? quiet_nan<A>() : 0;
  if (kind == Box::Kind::kValid) {
    for_each_bin_tile<1>(
        args, box, first_channel + args.channel_lanes.remainder(lane_index()), bin,
        part * block_warps() + warp_index(),
        [&](const A* row_sums, const A* x_weights) { sum += x_weights[0] * row_sums[0]; });
  }
  subwarp_all_reduce_sum<1>(&sum, kWarpSize, lanes);
  const auto store = [&](int64_t index, double total) {
    output[index] = from_acc_type<T>(static_cast<A>(total));
  };
  sums.add_part(part,
                {params.pooled_offset(roi, first_channel) + bin, args.bins.value(),
                 min(lanes, static_cast<int>(params.shape.channels) - first_channel)},
                sum, store);
  sums.reduce_parts(store);
}

template <typename T>
void launch_forward_large_bin_kernel(const Params& params, const T* features, T* output,
                                     Context& context) {
  const LargeBinPlan plan = plan_large_bins(params, false, get_device_limits(context));
  const PartialSums sums(params.pooled_offset(params.shape.rois, 0), plan.parts, context);
  launch<prroi_forward_large_bin_kernel<T>>(context, get_launch_shape(plan),
                                            LargeBinArgs<T>(params, plan, features), sums, output);
}

}  // namespace triops::prroi
