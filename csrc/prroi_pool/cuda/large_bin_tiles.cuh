// What the two kernels for large bins share. A bin is divided into tiles of kWarpSize rows, which
// are assigned to warps round-robin. Lanes follow memory order: columns, or first channels if those
// are innermost.
#pragma once

#include "common/cuda/launch.cuh"
#include "common/cuda/thread_index.cuh"
#include "common/fast_divmod.h"
#include "prroi_pool/cuda/partial_sums.cuh"
#include "prroi_pool/cuda/tile_column.cuh"

namespace triops::prroi {

template <typename T>
struct LargeBinArgs {
  LargeBinArgs(const Params& params, const LargeBinPlan& plan, const void* features)
      : params(params),
        features(static_cast<const T*>(features)),
        row_stride(params.shape.width * params.pixel_stride()),
        channel_lanes(plan.channel_lanes),
        chunks(plan.chunks),
        bins(params.shape.bins()),
        pooled_width(params.shape.pooled_width),
        warps_per_task(plan.warps_per_task),
        parts(plan.parts) {}

  Params params;
  const T* features;
  int64_t row_stride;
  FastDivmod channel_lanes;
  FastDivmod chunks;
  FastDivmod bins;
  FastDivmod pooled_width;
  FastDivmod warps_per_task;
  FastDivmod parts;
};

// Calls consume(row_sums, x_weights) for this lane's column in each tile of warp `warp_rank`.
// `row_sums` has the column's sum with each component of the y weights.
template <int kWeightComponents, typename T, typename Consume>
TRIOPS_DEVICE void for_each_bin_tile(const LargeBinArgs<T>& args, const Box& box, int channel,
                                     int bin, int warp_rank, const Consume& consume) {
  using A = Acc<T>;
  const Params& params = args.params;
  const Shape& shape = params.shape;
  const int row = args.pooled_width.quotient(bin);
  const int column = args.pooled_width.remainder(bin);
  const Axis y = box.axis(params, true);
  const Axis x = box.axis(params, false);
  const Range ys = y.pixels(row, row + 1, shape.height);
  const Range xs = x.pixels(column, column + 1, shape.width);
  if (xs.size() <= 0) return;
  const int tile_width = args.channel_lanes.quotient(kWarpSize);
  const int across = ceil_div(xs.size() * args.channel_lanes.value(), kWarpSize);
  const int tiles = across * ceil_div(ys.size(), kWarpSize);
#pragma unroll 1
  for (int tile = warp_rank; tile < tiles; tile += args.warps_per_task.value()) {
    const int top = ys.begin + tile / across * kWarpSize;
    const int own_x =
        xs.begin + tile % across * tile_width + args.channel_lanes.quotient(lane_index());
    const bool inside = own_x < xs.end && channel < shape.channels;
    const TileColumn<T, kWarpSize, 1> values(
        args.features + params.map_offset(box.image(), channel, top, own_x),
        inside ? ys.end - top : 0, args.row_stride);
    A y_weights[kWeightComponents];
    A x_weights[kWeightComponents];
    y.write_weight<kWeightComponents>(row, params.inverse_pooled_size[0], top + lane_index(),
                                      y_weights, 1);
    x.write_weight<kWeightComponents>(column, params.inverse_pooled_size[1], own_x, x_weights, 1);
    A row_sums[kWeightComponents] = {};
#pragma unroll
    for (int plane = 0; plane < kWeightComponents; ++plane)
      values.reduce_rows(y_weights[plane], row_sums + plane);
    if (inside) consume(row_sums, x_weights);
  }
}

inline LaunchShape get_launch_shape(const LargeBinPlan& plan) {
  return {.blocks = plan.blocks, .threads = plan.threads, .cooperative = plan.parts > 1};
}

}  // namespace triops::prroi
