// The feature gradient of a few RoIs of one bin each, as in a pyramid pooling head.
//
// Grid: one warp for each plane of the map.
// Block: a warp iterates over tiles of 32 x 32 pixels. Lane i owns column i, and computes the
//   weights of column i and row i.
// Shared memory: none.
// Synchronization: warp shuffles only.
// Preconditions: one bin, 1 to 32 RoIs, and a contiguous map of at most 2^20 pixels.
#pragma once

#include "common/cuda/launch.cuh"
#include "common/cuda/thread_index.cuh"
#include "common/fast_divmod.h"
#include "prroi_pool/cuda/launch_plans.h"

namespace triops::prroi {

constexpr int kSingleBinWarps = 4;

struct BackwardSingleBinArgs {
  Params params;
  FastDivmod channels;
  int planes;
  int64_t pitch;  // The width. In 64 bits, a step down is one addition.
};

template <typename T>
__global__ void __launch_bounds__(kSingleBinWarps* kWarpSize, sizeof(T) == 8 ? 4 : 8)
    prroi_backward_single_bin_kernel(const TRIOPS_GRID_CONSTANT BackwardSingleBinArgs args,
                                     const T* __restrict__ grad_output,
                                     T* __restrict__ grad_features) {
  using A = Acc<T>;
  const Params& params = args.params;
  const Shape& shape = params.shape;
  const int64_t pitch = args.pitch;
  const int plane = static_cast<int>(blockIdx.x) * kSingleBinWarps + warp_index();
  if (plane >= args.planes) return;

  // Lane i loads RoI i.
  const int roi = min(lane_index(), static_cast<int>(shape.rois) - 1);
  const A own_grad =
      to_acc_type(grad_output[roi * shape.channels + args.channels.remainder(plane)]);
  const Box box = Box::read(params, roi);
  const unsigned on_image =
      __ballot_sync(kFullWarp, roi == lane_index() && box.index == args.channels.quotient(plane) &&
                                   box.kind(shape) == Box::Kind::kValid);
  const Axis own_y = box.axis(params, true);
  const Axis own_x = box.axis(params, false);
  grad_features += plane * shape.pixels();
#pragma unroll 1
  for (int top = 0; top < shape.height; top += kWarpSize) {
#pragma unroll 1
    for (int left = 0; left < shape.width; left += kWarpSize) {
      A sums[kWarpSize] = {};
#pragma unroll 1
      for (unsigned rest = on_image; rest != 0; rest &= rest - 1) {
        const auto from_owner = [&](auto value) {
          return __shfl_sync(kFullWarp, value, __ffs(static_cast<int>(rest)) - 1);
        };
        const auto weight = [&](const Axis& own, int first) {
          return Axis{from_owner(own.start), from_owner(own.bin_length),
                      from_owner(own.inverse_bin_length)}
              .weight<A>(0, first + lane_index());
        };
        const A y_weight = weight(own_y, top);
        const A x_weight = weight(own_x, left);
        const A grad = from_owner(own_grad);
        // Zero weights are skipped, so that a non-finite gradient stays in the bin's support.
        const A column_grad = x_weight != 0 ? x_weight * grad : 0;
        const unsigned weighted_rows = __ballot_sync(kFullWarp, y_weight != 0);
#pragma unroll
        for (int i = 0; i < kWarpSize; ++i) {
          const A row_weight = __shfl_sync(kFullWarp, y_weight, i);
          if ((weighted_rows >> i & 1U) != 0) sums[i] += row_weight * column_grad;
        }
      }
      const int count = left + lane_index() < shape.width ? shape.height - top : 0;
      T* result = grad_features + (top * shape.width + left + lane_index());
#pragma unroll
      for (int i = 0; i < kWarpSize; ++i, result += pitch) {
        if (i < count) *result = from_acc_type<T>(sums[i]);
      }
    }
  }
}

template <typename T>
void launch_backward_single_bin_kernel(const Params& params, const T* grad_output, T* grad_features,
                                       Context& context) {
  const Shape& shape = params.shape;
  const BackwardSingleBinArgs args{.params = params,
                                   .channels = FastDivmod(shape.channels),
                                   .planes = checked_int32_cast(shape.batch_size * shape.channels),
                                   .pitch = shape.width};
  const LaunchShape grid{.blocks = ceil_div<int64_t>(args.planes, kSingleBinWarps),
                         .threads = kSingleBinWarps * kWarpSize};
  launch<prroi_backward_single_bin_kernel<T>>(context, grid, args, grad_output, grad_features);
}

}  // namespace triops::prroi
