// The RoIs' gradient for a few large bins.
//
// Grid: `parts` blocks for each RoI.
// Block: the RoI's warps iterate over (channel chunk, bin, warp rank), and for_each_bin_tile gives
//   each its tiles.
// Shared memory: PartialSums' buffer.
// Synchronization: one block barrier. With parts > 1, a grid barrier in a cooperative launch.
// Preconditions: grad_output is contiguous, and there are at most kMaxLargeBinTasks tasks.
#pragma once

#include "common/cuda/launch.cuh"
#include "common/cuda/thread_index.cuh"
#include "prroi_pool/cuda/large_bin_tiles.cuh"

namespace triops::prroi {

template <typename T>
__global__ void __launch_bounds__(kMaxThreads, get_large_bin_blocks_per_sm(sizeof(T), true))
    prroi_backward_rois_large_bin_kernel(const TRIOPS_GRID_CONSTANT LargeBinArgs<T> args,
                                         const RoiGradientSums sums,
                                         const T* __restrict__ grad_output) {
  using A = Acc<T>;
  const Params& params = args.params;
  const int roi = args.parts.quotient(static_cast<int>(blockIdx.x));
  const int part = args.parts.remainder(static_cast<int>(blockIdx.x));
  const Box box = Box::read(params, roi);
  const int work_item_count =
      box.kind(params.shape) == Box::Kind::kValid
          ? args.chunks.value() * args.bins.value() * args.warps_per_task.value()
          : 0;
  A own[kRoiColumns] = {};
#pragma unroll 1
  for (int work_item = part * block_warps() + warp_index(); work_item < work_item_count;
       work_item += args.parts.value() * block_warps()) {
    const int task = args.warps_per_task.quotient(work_item);
    const int bin = args.bins.remainder(task);
    const int channel = args.bins.quotient(task) * args.channel_lanes.value() +
                        args.channel_lanes.remainder(lane_index());
    const T grad =
        grad_output[params.pooled_offset(roi, min<int64_t>(channel, params.shape.channels - 1)) +
                    bin];
    for_each_bin_tile<kWeightAndDerivatives>(
        args, box, channel, bin, args.warps_per_task.remainder(work_item),
        [&](const A* row_sums, const A* x_weights) {
          accumulate_corner_gradients(
              to_acc_type(grad) * row_sums[0], to_acc_type(grad) * row_sums[1],
              to_acc_type(grad) * row_sums[2], x_weights, 1, own[1], own[2], own[3], own[4]);
        });
  }
  sums.add_part(roi, part, own);
  sums.reduce_parts();
}

template <typename T>
void launch_backward_rois_large_bin_kernel(const Params& params, const T* features,
                                           const T* grad_output, const TypeErasedArray& grad_rois,
                                           Context& context) {
  const LargeBinPlan plan = plan_large_bins(params, true, get_device_limits(context));
  const RoiGradientSums sums(params, grad_rois, plan.parts, context);
  launch<prroi_backward_rois_large_bin_kernel<T>>(
      context, get_launch_shape(plan), LargeBinArgs<T>(params, plan, features), sums, grad_output);
}

}  // namespace triops::prroi
