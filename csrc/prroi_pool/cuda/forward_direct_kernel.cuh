// Pooling directly from the map, where too few channels or bins would share a weight table.
//
// Grid: one group of kLanesPerBin lanes for each RoI, bin and chunk of 32 / kLanesPerBin channels.
// Block: a group iterates over its bin in square tiles. Lane i owns column i, and computes the
//   weights of column i and row i.
// Shared memory: none.
// Synchronization: warp shuffles only.
// Preconditions: the output has at most 2^30 elements.
#pragma once

#include "common/cuda/launch.cuh"
#include "common/cuda/reduce.cuh"
#include "common/cuda/thread_index.cuh"
#include "common/fast_divmod.h"
#include "prroi_pool/cuda/launch_plans.h"
#include "prroi_pool/cuda/tile_column.cuh"

namespace triops::prroi {

constexpr int kDirectThreads = 128;

struct ForwardDirectArgs {
  Params params;
  FastDivmod bins;
  FastDivmod pooled_width;
  FastDivmod chunks;
  int group_count;
  int64_t row_stride;  // In 64 bits, a step is one addition.
  int64_t channel_stride;
};

constexpr int get_direct_blocks_per_sm(int element, int group_index) {
  return element == 8 ? 4 : (group_index == kWarpSize ? 8 : 6);
}

template <typename T, int kLanesPerBin>
__global__ void __launch_bounds__(kDirectThreads, get_direct_blocks_per_sm(sizeof(T), kLanesPerBin))
    prroi_forward_direct_kernel(const TRIOPS_GRID_CONSTANT ForwardDirectArgs args,
                                const T* __restrict__ features, T* __restrict__ output) {
  using A = Acc<T>;
  constexpr int kChannels = kWarpSize / kLanesPerBin;
  const Params& params = args.params;
  const Shape& shape = params.shape;
  const int lane_rank = thread_index() % kLanesPerBin;
  const int group_index = static_cast<int>(blockIdx.x) * (kDirectThreads / kLanesPerBin) +
                          thread_index() / kLanesPerBin;
  const int line = args.bins.quotient(min(group_index, args.group_count - 1));
  const int bin = min(group_index, args.group_count - 1) - line * args.bins.value();
  const int roi = args.chunks.quotient(line);
  const int first_channel = (line - roi * args.chunks.value()) * kChannels;
  const int channels = static_cast<int>(shape.channels) - first_channel;
  const int row = args.pooled_width.quotient(bin);
  const int column = bin - row * shape.pooled_width;

  const Box box = Box::read(params, roi);
  const Box::Kind kind = box.kind(shape);
  const Axis y = box.axis(params, true);
  const Axis x = box.axis(params, false);
  const Range xs = x.pixels(column, column + 1, shape.width);
  Range ys = y.pixels(row, row + 1, shape.height);
  if (kind != Box::Kind::kValid) ys.end = ys.begin;
  features += params.map_offset(kind == Box::Kind::kValid ? box.image() : 0, first_channel, 0, 0);

  A sums[kChannels] = {};
#pragma unroll 1
  for (int left = xs.begin; __any_sync(kFullWarp, ys.size() > 0) != 0;) {
    const int count = left + lane_rank < xs.end ? ys.size() : 0;
    const TileColumn<T, kLanesPerBin, kChannels> values(
        features + ys.begin * args.row_stride + (left + lane_rank) * params.pixel_stride(), count,
        args.row_stride, channels, args.channel_stride);
    const A y_weight = y.weight<A>(row, ys.begin + lane_rank);
    const A x_weight = x.weight<A>(column, left + lane_rank);
    A down[kChannels] = {};
    values.reduce_rows(y_weight, down);
#pragma unroll
    for (int k = 0; k < kChannels; ++k) {
      if (count > 0) sums[k] += x_weight * down[k];
    }
    left += kLanesPerBin;
    if (left < xs.end) continue;
    left = xs.begin;
    ys.begin = min(ys.begin + kLanesPerBin, ys.end);
  }
  subwarp_all_reduce_sum<kChannels>(sums, kLanesPerBin);
  if (lane_rank > 0 || group_index >= args.group_count) return;
  output += params.pooled_offset(roi, first_channel) + bin;
#pragma unroll
  for (int k = 0; k < kChannels; ++k, output += args.bins.value()) {
    if (k < channels)
      *output = from_acc_type<T>(kind == Box::Kind::kInvalid ? quiet_nan<A>() : sums[k]);
  }
}

template <typename T, int kLanesPerBin>
void launch_forward_direct_kernel(const Params& params, const T* features, T* output,
                                  Context& context) {
  const Shape& shape = params.shape;
  const int64_t chunks = ceil_div(shape.channels, kWarpSize / kLanesPerBin);
  const ForwardDirectArgs args{
      .params = params,
      .bins = FastDivmod(shape.bins()),
      .pooled_width = FastDivmod(shape.pooled_width),
      .chunks = FastDivmod(chunks),
      .group_count = checked_int32_cast(shape.rois * chunks * shape.bins()),
      .row_stride = shape.width * params.pixel_stride(),
      .channel_stride = params.channel_stride()};
  const LaunchShape grid{
      .blocks = ceil_div<int64_t>(args.group_count, kDirectThreads / kLanesPerBin),
      .threads = kDirectThreads};
  launch<prroi_forward_direct_kernel<T, kLanesPerBin>>(context, grid, args, features, output);
}

}  // namespace triops::prroi
