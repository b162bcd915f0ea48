// The RoIs' gradient: the separable forward pass, with the weights' derivatives.
//
// Grid: `parts` blocks for each RoI. With kGlobalWorkspace, a grid-stride loop over those tasks.
// Block: as in SeparablePooling. Each thread accumulates the four corners' gradients.
// Shared memory: SeparablePooling's workspace, unless kGlobalWorkspace; and PartialSums' buffer.
// Synchronization: block barriers. With parts > 1, a grid barrier in a cooperative launch.
// Preconditions: grad_output is contiguous. Without kGlobalWorkspace, the map has fewer than 2^31
//   elements.
#pragma once

#include "common/cuda/launch.cuh"
#include "common/cuda/reduce.cuh"
#include "common/cuda/thread_index.cuh"
#include "prroi_pool/cuda/partial_sums.cuh"
#include "prroi_pool/cuda/separable_pooling.cuh"

namespace triops::prroi {

template <typename T, bool kGlobalWorkspace>
__global__ void __launch_bounds__(kMaxThreads, 2)
    prroi_backward_rois_kernel(const TRIOPS_GRID_CONSTANT SeparableArgs<T> args,
                               const T* __restrict__ grad_output, const RoiGradientSums gradient) {
  using A = Acc<T>;
  const Shape& shape = args.params.shape;

  for_each_task<kGlobalWorkspace>(args, [&](auto task) {
    SeparablePooling<T, kWeightAndDerivatives, kGlobalWorkspace> pooling(
        args, get_workspace<kGlobalWorkspace>(args), task);
    const T* pooled = grad_output + pooling.pooled_offset();
    A sums[kRoiColumns] = {};
    pooling.run([&](const Bin& bin, const LaneGroup& lane_group) {
      if (!lane_group.active) return;
      const T* source = pooled + (int64_t{bin.channel} * shape.bins() + bin.index);
      T grads[kChannelsPerThread] = {};
#pragma unroll
      for (int i = 0; i < kChannelsPerThread; ++i) {
        if (i >= bin.repeated && i < pooling.channels_per_vector())
          grads[i] = source[i * shape.bins()];
      }
#pragma unroll 1
      for (int x = bin.pixels.begin; x < bin.pixels.end; x += lane_group.size) {
        A rows[kWeightAndDerivatives] = {};
#pragma unroll
        for (int plane = 0; plane < kWeightAndDerivatives; ++plane) {
          A column[kChannelsPerThread];
          pooling.read_cell(plane, bin.cell + x, column);
#pragma unroll
          for (int i = 0; i < kChannelsPerThread; ++i)
            rows[plane] += to_acc_type(grads[i]) * column[i];
        }
        accumulate_corner_gradients(rows[0], rows[1], rows[2], pooling.x_weights(bin) + x,
                                    x_weight_count(shape), sums[1], sums[2], sums[3], sums[4]);
      }
    });
    if constexpr (kGlobalWorkspace) __syncthreads();  // A block takes several tasks.
    gradient.add_part(pooling.roi(), pooling.part(), sums);
  });
  gradient.reduce_parts();
}

template <typename T, bool kGlobalWorkspace>
void launch_backward_rois_kernel(const Params& params, const T* features, const T* grad_output,
                                 const TypeErasedArray& grad_rois, Context& context) {
  const SeparablePlan plan =
      plan_separable_kernel(params.shape, params.dtype, true, get_device_limits(context));
  const RoiGradientSums sums(params, grad_rois, plan.parts, context);
  launch<prroi_backward_rois_kernel<T, kGlobalWorkspace>>(
      context, get_launch_shape(plan, plan.parts > 1),
      make_separable_args(params, plan, features, context), grad_output, sums);
}

}  // namespace triops::prroi
