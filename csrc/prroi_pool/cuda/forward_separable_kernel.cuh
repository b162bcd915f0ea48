// Pooling as two one-dimensional passes. This is the general forward kernel.
//
// Grid: one block for each RoI, chunk of channels and band of bin rows. With kGlobalWorkspace, a
//   grid-stride loop over those tasks.
// Block: as in SeparablePooling.
// Shared memory: SeparablePooling's workspace, unless kGlobalWorkspace: the bins' pixel ranges, the
//   y and x weights, and the buffer between the two passes.
// Synchronization: block barriers between the passes.
// Preconditions: without kGlobalWorkspace, the map has fewer than 2^31 elements.
#pragma once

#include "common/cuda/launch.cuh"
#include "common/cuda/reduce.cuh"
#include "common/cuda/thread_index.cuh"
#include "prroi_pool/cuda/separable_pooling.cuh"

namespace triops::prroi {

template <typename T, bool kGlobalWorkspace>
__global__ void __launch_bounds__(kMaxThreads, sizeof(T) == 8 ? 2 : 3)
    prroi_forward_separable_kernel(const TRIOPS_GRID_CONSTANT SeparableArgs<T> args,
                                   T* __restrict__ output) {
  using A = Acc<T>;
  const Shape& shape = args.params.shape;
  for_each_task<kGlobalWorkspace>(args, [&](auto task) {
    SeparablePooling<T, 1, kGlobalWorkspace> pooling(args, get_workspace<kGlobalWorkspace>(args),
                                                     task);
    T* pooled = output + pooling.pooled_offset();
    const Box::Kind kind = pooling.run([&](const Bin& bin, const LaneGroup& lane_group) {
      const A* weights = pooling.x_weights(bin);
      A sums[kChannelsPerThread] = {};
#pragma unroll 1
      for (int x = bin.pixels.begin; x < bin.pixels.end; x += lane_group.size) {
        A column[kChannelsPerThread];
        pooling.read_cell(0, bin.cell + x, column);
#pragma unroll
        for (int i = 0; i < kChannelsPerThread; ++i) sums[i] += weights[x] * column[i];
      }
      subwarp_all_reduce_sum<kChannelsPerThread>(sums, lane_group.size);
      if (!lane_group.writes()) return;
      T* result = pooled + (int64_t{bin.channel} * shape.bins() + bin.index);
#pragma unroll
      for (int i = 0; i < kChannelsPerThread; ++i) {
        if (i < pooling.channels_per_vector()) result[i * shape.bins()] = from_acc_type<T>(sums[i]);
      }
    });
    if (kind == Box::Kind::kValid || pooling.band() > 0) return;
#pragma unroll 1
    for (int64_t i = thread_index(); i < int64_t{pooling.channels()} * shape.bins();
         i += block_threads()) {
      pooled[i] = from_acc_type<T>(kind == Box::Kind::kEmpty ? 0 : quiet_nan<A>());
    }
  });
}

template <typename T, bool kGlobalWorkspace>
void launch_forward_separable_kernel(const Params& params, const T* features, T* output,
                                     Context& context) {
  const SeparablePlan plan =
      plan_separable_kernel(params.shape, params.dtype, false, get_device_limits(context));
  launch<prroi_forward_separable_kernel<T, kGlobalWorkspace>>(
      context, get_launch_shape(plan, false), make_separable_args(params, plan, features, context),
      output);
}

}  // namespace triops::prroi
